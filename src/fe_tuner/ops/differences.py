"""Finds where a plan's result differs from another plan's, so that float64 can say whether the first is right."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .graph import Graph
from .references import reference
from .sampling import SAMPLE_ELEMENTS, Axis, Expected, Memory, Region, blocks, whole

_ENOUGH_FOR_A_MEDIAN = 1000


def is_complete(sample: Sequence[Expected]) -> bool:
    """Whether the sample has every element of every output. One of ragged tokens may name some twice, or none."""
    return all(
        each.values.size == math.prod(each.tensor.shape) and all(np.min(index) >= 0 for index in each.indices)
        for each in sample
    )


def disputed(
    graph: Graph, sample: Sequence[Expected], ours: Memory, theirs: Memory | None, tf32: bool
) -> Iterator[Expected]:
    """The float64 reference for each region of the outputs in which the two differ. With no second, for all."""
    for sampled in sample:
        floor = _floor(sampled, ours)

        def differ(axes: list[Axis], sampled: Expected = sampled, floor: float = floor) -> bool:
            if theirs is None:
                return True
            index = np.ix_(*axes)
            values = theirs.read(sampled.tensor, *index)
            other = Expected(sampled.tensor, index, values, abs(_finite(ours, values)) + floor, sampled.tolerance)
            return not other.error(ours) <= sampled.tolerance

        if sampled.of_outputs:  # which is whole already
            yield from [sampled] * differ(whole(sampled.tensor.shape))
            continue
        # A region is as large as the sample, which is known to fit.
        for coarse in filter(differ, blocks(whole(sampled.tensor.shape), max(SAMPLE_ELEMENTS, sampled.values.size))):
            for axes in filter(differ, blocks(coarse, max(sampled.values.size, sampled.tensor.shape[-1]))):
                yield from reference(graph, ours, tf32, Region(sampled.tensor.name, axes))


def _floor(sampled: Expected, memory: Memory) -> float:
    """The part of the scale that does not follow the value."""
    excess = sampled.scale - abs(_finite(memory, sampled.values)) * (sampled.tensor.role == "data")
    if sampled.is_checked is None:
        return float(excess.mean())
    # Near a pole a few scales are huge, and their mean would hide every difference.
    some = np.array(excess.reshape(-1)[:: 1 + excess.size // _ENOUGH_FOR_A_MEDIAN].tolist())
    return float(np.median(np.append(some[np.isfinite(some)], 0.0)))


def _finite(memory: Memory, values: Any) -> Any:
    """Without the -inf that a row with no keys has for its statistics."""
    return memory.xp.where(values == -np.inf, 0.0, values)
