"""Float64 sums for each channel of a result that a plan has written.

That result is checked by itself. Sums of the exact one would differ by its roundings, and so hide a lost row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..sampling import BLOCK_ELEMENTS, Expected, Memory, blocks, tolerance, whole
from ..tensor import DTYPES, Tensor

Terms = Callable[[Any, tuple[Any, ...]], list[Any]]  # takes some of the result's values, and their indices


def added_up(memory: Memory, result: Tensor, axis: int, terms: Terms) -> list[Any]:
    """Each term's sum over all but this axis."""
    channels, found = result.shape[axis], []
    for block in blocks(whole(np.delete(result.shape, axis).tolist()), BLOCK_ELEMENTS // 4 // channels):
        *at, channel = np.ix_(*block, np.arange(channels))  # the channels last, as in memory
        at.insert(axis % len(result.shape), channel)
        found.append([term.reshape(-1, channels).sum(0) for term in terms(memory.read(result, *at), tuple(at))])
    return list(map(sum, zip(*found)))


def sum_and_scale(memory: Memory, result: Tensor, axis: int, terms: Terms = lambda y, _: [y, y * y]) -> tuple[Any, Any]:
    """`terms` gives what is added up, and the squares of its scales."""
    values, squares = added_up(memory, result, axis, terms)
    return values, abs(values) + squares**0.5 + DTYPES["float32"].smallest_normal


def expected_total(
    total: Tensor, rows: int, memory: Memory, is_finite: bool, bounded: Callable[[Memory], tuple[Any, Any]]
) -> Expected:
    """`bounded` gives its values and their scales, after each run."""

    @np.errstate(all="ignore")
    def fields(memory: Memory) -> dict[str, Any]:
        values, scale = bounded(memory)
        is_checked = None if is_finite else scale < DTYPES["float32"].largest ** 0.5
        return {"values": values, "scale": scale, "is_checked": is_checked}

    unknown = memory.xp.zeros(total.shape)
    return Expected(total, (np.arange(total.span),), unknown, unknown, tolerance("float32", rows), of_outputs=fields)
