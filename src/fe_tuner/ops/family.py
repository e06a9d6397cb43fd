"""Which problems are the same layer at another batch, size or length, and how far apart two of them are."""

import math
from collections.abc import Sequence
from typing import Any

from .graph import digest

# Of each shape, the dimensions that a layer's weights leave free.
_FREE = {"x": (0, 2, 3, 4), "q": (0, 2), "k": (0, 2), "v": (0, 2)}
_FOLLOW_THE_SIZES = ("output_padding", "pages", "q_strides", "k_strides", "v_strides")


def family_of(problem: dict[str, Any]) -> tuple[str, list[int]] | None:
    """A name for all but the problem's sizes, and those sizes. None for a user's own pygraph."""
    if "arguments" not in problem:
        return None
    rest = {name: value for name, value in problem["arguments"].items() if name not in _FOLLOW_THE_SIZES}
    rest |= {name: True for name in ("mask", "bias", "ragged", "x_strides", "y_strides") if name in rest}
    rest |= {"other_strides": sorted(rest["other_strides"])} if "other_strides" in rest else {}
    if "q" in rest:
        rest.setdefault("v", rest.setdefault("k", rest["q"]))
    sizes = []
    if "a" in rest:
        sizes, rest["a"], rest["b"] = [math.prod(rest["a"][:-1])], len(rest["b"]), rest["b"][-2:]
    if problem["op"].startswith("layer_norm"):
        *rows, rest["channels"] = rest.pop("x")
        sizes = [math.prod(rows)]
    for name in filter(rest.__contains__, _FREE):
        if name != "v":  # its sizes are those of k
            sizes += [size for axis, size in enumerate(rest[name]) if axis in _FREE[name]]
        rest[name] = [None if axis in _FREE[name] else size for axis, size in enumerate(rest[name])]
    return digest([problem["op"], rest])[:16], sizes


def distance(one: Sequence[int], other: Sequence[int]) -> float:
    """How unlike two sets of sizes are. The amount of work counts most, and then each size's own ratio."""
    logs = [math.log(first / second) for first, second in zip(one, other, strict=True)]
    return abs(sum(logs)) + sum(map(abs, logs)) / 4
