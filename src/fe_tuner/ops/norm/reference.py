"""A sample of a group norm in float64: whole groups for the statistics, and some of their pixels for the result."""

from typing import Any

import numpy as np

from ..finished import finished, telling_size
from ..missing_data import Gap
from ..sampling import (
    BLOCK_ELEMENTS,
    SAMPLE_ELEMENTS,
    Expected,
    Memory,
    Region,
    blocks,
    sample,
    split,
    tolerance,
    whole,
)
from ..tensor import DTYPES
from .graph import GroupNorm

# Statistics from plain sums of squares go wrong on such inputs, in float32 at least.
_MEANS = {"float16": 100.0, "bfloat16": 20.0, "float32": 300.0}
_MOST_READ = 2**25


def fill_inputs(graph: GroupNorm, memory: Memory, hard: bool) -> None:
    x, *affine = graph.core_inputs
    memory.randomize(x, mean=_MEANS[graph.dtype])
    # One outlier makes each group's statistics its own.
    samples, groups = np.ix_(*whole([graph.x[0], graph.groups]))
    outliers = (
        np.random.default_rng(0).uniform(0, 2, (graph.x[0], graph.groups)) * min(graph.product_sizes[2], 1e8) ** 0.5
    )
    corner = [np.zeros(1, dtype=np.int64)] * len(graph.x[2:])
    memory.write(x, memory.xp.asarray(_MEANS[graph.dtype] + outliers), samples, groups * graph.group_channels, *corner)
    for tensor in affine:
        memory.randomize(tensor, deviation=2.0 * telling_size(graph))
    for tensor in graph.operands:
        memory.randomize(tensor)


def expected(graph: GroupNorm, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    (x, *affine), length = graph.core_inputs, graph.product_sizes[2]
    samples, groups = sample([graph.x[0], graph.groups], _MOST_READ // length)
    chosen = sample([graph.group_channels, *graph.x[2:]], SAMPLE_ELEMENTS // (len(samples) * len(groups)))
    if region:
        samples, (groups, channels) = region.axes[0], split(region.axes[1], graph.group_channels)
        chosen = [channels, *region.axes[2:]]
    count, within = len(samples) * len(groups), tuple(range(2, len(graph.x) + 1))

    def indices(axes: list[Any]) -> tuple[Any, ...]:
        n, group, channel, *spatial = np.ix_(samples, groups, *axes)
        return n, group * graph.group_channels + channel, *spatial

    def average(term: Any) -> Any:
        parts = blocks(whole([graph.group_channels, *graph.x[2:]]), max(1, BLOCK_ELEMENTS // count))
        return sum(term(memory.read(x, *indices(part))).sum(within, keepdims=True) for part in parts) / length

    mean = average(lambda values: values)
    deviation = (average(lambda values: (values - mean) * (values - mean)) + graph.eps) ** 0.5
    places = indices(chosen)
    weight, bias = (memory.read(tensor, places[1]) for tensor in affine) if affine else (1.0, 0.0)
    normal = (memory.read(x, *places) - mean) / deviation
    # The mean is itself rounded to float32.
    rounded_mean = abs(mean) / deviation * DTYPES["float32"].rounding / tolerance(graph.dtype, 1) * 8
    scale = (abs(normal) + 1.0 + rounded_mean) * abs(weight) + abs(bias) + DTYPES[graph.dtype].smallest_normal
    return finished(
        graph, memory, Expected(graph.result, places, normal * weight + bias, scale, tolerance(graph.dtype, 1))
    )


def gaps(graph: GroupNorm, memory: Memory) -> list[Gap]:
    """None, since no plan multiplies one group's values by another's zeros."""
    return []
