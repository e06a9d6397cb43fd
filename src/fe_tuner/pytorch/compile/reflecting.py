"""The gradient of reflected padding, in loads that have no mask and never run backwards.

Inductor's own has up to 26 that do both, and its kernels can be wrong. In some, Triton 3.6 loses a term of an address.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .nodes import aten

_TARGETS = [getattr(aten, f"reflection_pad{rank}d_backward").default for rank in (1, 2, 3)]
_MOST_LOADS = 125  # for each element. All but one are of a border, which stays in the cache


def decompositions(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """What replaces entries of Inductor's table."""
    return {target: functools.partial(_gradient, table[target]) for target in _TARGETS if target in table}


def _gradient(inductors: Callable[..., Any], dy: Tensor, x: Tensor, padding: Sequence[Any]) -> Any:
    pairs = list(zip(padding[::2], padding[1::2]))
    is_plain = all(isinstance(width, int) and width >= 0 for width in padding)
    if not is_plain or math.prod(1 + before + after for before, after in pairs) > _MOST_LOADS:
        return inductors(dy, x, padding)
    gradient = dy.to(torch.promote_types(dy.dtype, torch.float32))
    for later, (before, after) in enumerate(pairs):
        padded, size = gradient, x.shape[axis := -1 - later]
        places = torch.arange(size, device=dy.device).view(-1, *[1] * later)
        gradient = padded.narrow(axis, before, size)
        for edge, step in [(0, -n) for n in range(1, before + 1)] + [(size - 1, n) for n in range(1, after + 1)]:
            gradient = gradient + torch.where(places == edge - step, padded.narrow(axis, before + edge + step, 1), 0)
    return gradient.to(dy.dtype).clone(memory_format=torch.contiguous_format)
