"""Attention's example inputs, and what is checked on them."""

import math
from collections.abc import Iterator

import numpy as np

from ..missing_data import Gap
from ..sampling import Axis, Expected, Memory, Region, mesh, read_integers, whole, write_all
from ..tensor import Tensor
from . import passes
from .graph import Attention

# Users report NaN gradients from some plans when every score is about this low.
_VERY_NEGATIVE_SCORE = -120.0
_FP8_DEVIATION = 32.0  # far from both ends of the range


def fill_inputs(graph: Attention, memory: Memory, hard: bool) -> None:
    # Scores of about 1 keep the softmax from collapsing onto one key, whatever the scale.
    mean, deviation = 0.0, (graph.score_scale * math.sqrt(graph.q[3])) ** -0.5
    if hard:
        mean = math.sqrt(-_VERY_NEGATIVE_SCORE / (graph.score_scale * graph.q[3]))
        deviation = mean / 16
    spreads = {"q": (mean, deviation), "k": (-mean, deviation), "v": (0.0, 1.0), "do": (0.0, 1.0)}
    scales = {f"descale_{name}": spread / _FP8_DEVIATION for name, (_, spread) in spreads.items()}
    scales["scale_ds"] = 128 / (graph.score_scale * math.sqrt(graph.v[3]))

    for tensor in graph.inputs:
        if tensor.name in spreads:
            memory.randomize(tensor, *((0.0, _FP8_DEVIATION) if graph.fp8 else spreads[tensor.name]))
        elif tensor.name in ("mask", "bias"):
            _fill_mask(memory, tensor)
        elif tensor.role == "lengths":
            write_all(memory, tensor, _lengths(graph.q[0], *tensor.limits))
        elif tensor.role == "offsets":
            total, longest = tensor.limits
            ends = np.cumsum(_lengths(graph.q[0], longest))
            write_all(memory, tensor, [0, *np.floor(ends * min(1.0, total / ends[-1]))])
        elif tensor.role == "pages":  # scattered over the pool, as in a cache that has been in use
            pool = tensor.limits[0] + 1
            pages = np.random.default_rng(0).choice(pool, min(pool, tensor.span), replace=False)
            write_all(memory, tensor, np.resize(pages, tensor.span))
        elif tensor.role == "seed":
            write_all(memory, tensor, [1234])
        elif tensor.role == "scale":
            usual = 1 / _FP8_DEVIATION if tensor.name.startswith("descale") else _FP8_DEVIATION
            write_all(memory, tensor, [scales.get(tensor.name, usual)])
        elif tensor.name == "o":  # of a ragged one, only the sequences' own rows are computed below
            memory.randomize(tensor)
    if graph.backward:
        passes.write_forward(graph, memory)


def expected(graph: Attention, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    return (passes.backward if graph.backward else passes.forward)(graph, memory, tf32, region)


def gaps(graph: Attention, memory: Memory) -> Iterator[Gap]:
    """In the tokens that no sequence owns, for the passes that `settle.cu` cannot compute again."""
    for tensor in graph.inputs if graph.backward or graph.dropout else ():
        if len(tensor.shape) == 3 and (offsets := graph.offsets_of(tensor.name)):
            end = read_integers(memory, graph.tensors[offsets])[-1]
            if len(unowned := np.arange(end, tensor.shape[0])[:256]):
                yield Gap(math.nan, tensor, [unowned, *whole(tensor.shape[1:])], [np.arange(0)])


def _lengths(batch: int, longest: int) -> Axis:
    """Lengths such as a bucket serves: from just under its size down to half of it."""
    return np.maximum(1, longest - 1 - np.arange(batch) * longest // (2 * batch))


def _fill_mask(memory: Memory, tensor: Tensor) -> None:
    """Write a mostly open mask, with what kernels get wrong: padding on the left, and a row that sees nothing."""
    memory.randomize(tensor, mean=1.2 * (tensor.dtype == "bool"))
    batch, heads, queries, keys = whole(tensor.shape)
    closed = [(batch[-1:], heads, queries[-1:], keys[: len(keys) // 2])] if len(keys) > 1 else []
    if tensor.span > len(keys):
        closed.append((batch[:1], heads[:1], queries[:1], keys))
    for axes in closed:
        memory.write(tensor, memory.xp.full([len(axis) for axis in axes], -np.inf), *mesh(axes)[0])
