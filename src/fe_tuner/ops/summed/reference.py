"""The inner graph's reference, and the sums or the statistics of the result that a plan has written."""

import functools
from collections.abc import Iterator
from typing import Any

from ...fusion.to_float64 import Bounded, bounded_outputs
from .. import references
from ..finished import read_operands
from ..missing_data import Gap
from ..sampling import Expected, Memory, Region
from ..tensor import DTYPES
from .graph import Summed
from .totals import added_up, expected_total, sum_and_scale


def fill_inputs(graph: Summed, memory: Memory, hard: bool) -> None:
    references.fill_inputs(graph.inner, memory, hard)
    for tensor in graph.operands:
        if tensor not in graph.inner.operands:
            memory.randomize(tensor)


def expected(graph: Summed, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    """Every check has all of the sums, so no region is of them."""
    found, bounded = references.reference(graph.inner, memory, tf32, region), _statistic if graph.eps else _sum
    return found + [
        expected_total(tensor, graph.rows, memory, graph.has_finite_results, functools.partial(bounded, graph, place))
        for place, tensor in enumerate(() if region else graph.totals)
    ]


def _sum(graph: Summed, place: int, memory: Memory) -> tuple[Any, Any]:
    axis, one = graph.inner.channel_axis, graph.sums._replace(outputs=graph.sums.outputs[place : place + 1])

    def terms(y: Any, at: tuple[Any, ...]) -> list[Any]:
        operands = read_operands(memory, graph.sums, graph.operands, at, axis)
        [term] = bounded_outputs(one, memory.xp, Bounded(y, abs(y)), operands, DTYPES["float32"].rounding)
        return [term.values, term.scale**2]

    return sum_and_scale(memory, graph.inner.result, axis, terms)


def _statistic(graph: Summed, place: int, memory: Memory) -> tuple[Any, Any]:
    added = functools.partial(added_up, memory, graph.inner.result, graph.inner.channel_axis)
    mean = added(lambda y, _: [y])[0] / graph.rows
    deviation = (added(lambda y, _: [(y - mean) ** 2])[0] / graph.rows + graph.eps) ** 0.5
    return (1 / deviation, 1 / deviation) if place else (mean, abs(mean) / 32 + deviation / 8)


def gaps(graph: Summed, memory: Memory) -> Iterator[Gap]:
    return (gap._replace(channel_axis=graph.inner.channel_axis) for gap in references.gaps(graph.inner, memory))
