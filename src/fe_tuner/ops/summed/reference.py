"""The inner graph's reference, and float64 sums of the result that a plan has written.

That result is checked by itself. Sums of the exact product would differ by its roundings, and so hide a lost row.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...fusion.to_float64 import Bounded, bounded_outputs
from .. import references
from ..finished import read_operands
from ..missing_data import Gap
from ..sampling import BLOCK_ELEMENTS, Expected, Memory, Region, blocks, tolerance, whole
from ..tensor import DTYPES
from .graph import Summed

_FLOAT32 = DTYPES["float32"]


def fill_inputs(graph: Summed, memory: Memory, hard: bool) -> None:
    references.fill_inputs(graph.inner, memory, hard)
    for tensor in graph.operands:
        if tensor not in graph.inner.operands:
            memory.randomize(tensor)


def expected(graph: Summed, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    """Every check has all of the sums, so no region is of them."""
    found = references.reference(graph.inner, memory, tf32, region)
    if region:
        return found
    unknown, channels = memory.xp.zeros(graph.channels), (np.arange(graph.channels),)
    allowed = tolerance("float32", graph.rows)
    return found + [
        Expected(tensor, channels, unknown, unknown, allowed, of_outputs=functools.partial(_total, graph, place))
        for place, tensor in enumerate(graph.totals)
    ]


@np.errstate(all="ignore")
def _total(graph: Summed, place: int, memory: Memory) -> dict[str, Any]:
    """The fields of an Expected."""
    result, axis, xp = graph.inner.result, graph.inner.channel_axis, memory.xp

    def sums(terms: Callable[[Any, tuple[Any, ...]], list[Any]]) -> list[Any]:
        found = []
        for block in blocks(whole(np.delete(result.shape, axis).tolist()), BLOCK_ELEMENTS // 4 // graph.channels):
            *at, channel = np.ix_(*block, np.arange(graph.channels))  # the channels last, as in memory
            at.insert(axis % len(result.shape), channel)
            own = terms(memory.read(result, *at), tuple(at))
            found.append([term.reshape(-1, graph.channels).sum(0) for term in own])
        return list(map(sum, zip(*found)))

    def of_the_expression(y: Any, at: tuple[Any, ...]) -> list[Any]:
        operands = read_operands(memory, graph.sums, graph.operands, at, axis)
        one = graph.sums._replace(outputs=graph.sums.outputs[place : place + 1])
        [term] = bounded_outputs(one, xp, Bounded(y, abs(y)), operands, _FLOAT32.rounding)
        return [term.values, term.scale**2]

    if graph.eps:
        mean = sums(lambda y, _: [y])[0] / graph.rows
        deviation = (sums(lambda y, _: [(y - mean) ** 2])[0] / graph.rows + graph.eps) ** 0.5
        values, scale = [(mean, abs(mean) / 32 + deviation / 8), (1 / deviation, 1 / deviation)][place]
    else:
        values, squares = sums(of_the_expression)
        scale = abs(values) + squares**0.5 + _FLOAT32.smallest_normal
    is_checked = None if graph.has_finite_results else scale < _FLOAT32.largest**0.5
    return {"values": values, "scale": scale, "is_checked": is_checked}


def gaps(graph: Summed, memory: Memory) -> Iterator[Gap]:
    return (gap._replace(channel_axis=graph.inner.channel_axis) for gap in references.gaps(graph.inner, memory))
