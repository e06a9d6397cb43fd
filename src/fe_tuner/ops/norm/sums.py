"""Sums over whole groups in float64, for the references of both passes of a norm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..sampling import BLOCK_ELEMENTS, SAMPLE_ELEMENTS, Axis, Region, blocks, sample, split, whole
from .groups import Grouped

_MOST_READ = 2**25

Indices = tuple[Any, ...]  # of x, which broadcast to (samples, groups, a group's channels, *pixels)


class Part(NamedTuple):
    """Some groups of some samples. A batch norm's part has every sample."""

    graph: Grouped
    samples: Axis
    groups: Axis

    def indices(self, *within: Axis) -> Indices:
        """`within` are a group's channels and the pixels. By default, they are all channels and the first pixel."""
        channels, *pixels = within or whole([self.graph.group_channels, *[1] * len(self.graph.x[2:])])
        n, group, channel, *spatial = np.ix_(self.samples, self.groups, channels, *pixels)
        return n, group * self.graph.group_channels + channel, *spatial

    @property
    def of_statistics(self) -> Indices:
        n, group, *_ = np.ix_(self.samples, self.groups, *whole([1] * len(self.graph.x[1:])))
        return (n, group) if self.graph.groups else (group,)

    def over_pixels(self, terms: Callable[[Indices], list[Any]]) -> list[Any]:
        """The sum of each of the terms, for each channel of each sample."""
        channels, totals = np.arange(self.graph.group_channels), []
        most = max(1, BLOCK_ELEMENTS // 4 // (len(self.samples) * len(self.groups) * len(channels)))
        for pixels in blocks(whole(self.graph.x[2:]), most):
            axes = tuple(range(3, 3 + len(pixels)))
            totals.append([term.sum(axes, keepdims=True) for term in terms(self.indices(channels, *pixels))])
        return list(map(sum, zip(*totals)))

    def mean(self, sums: Any) -> Any:
        """Each group's, of what `over_pixels` gave."""
        return sums.sum(2 if self.graph.groups else (0, 2), keepdims=True) / self.graph.product_sizes[2]


def sampled(graph: Grouped, region: Region | None, every_sample: bool = False) -> tuple[Part, list[Axis]]:
    """The part whose statistics are needed, and the channels and pixels within its groups to compare."""
    batch, sizes = graph.x[0], [graph.group_channels, *graph.x[2:]]
    every_sample, length = (
        every_sample or not graph.groups,
        graph.group_channels * graph.pixels * graph.samples // batch,
    )
    if every_sample:
        samples, [groups] = np.arange(batch), sample([graph.sample_groups], _MOST_READ // (batch * length))
    else:
        samples, groups = sample([batch, graph.sample_groups], _MOST_READ // length)
    within = sample(sizes, SAMPLE_ELEMENTS // (len(samples) * len(groups)))
    if region and len(region.axes) > 2:
        (groups, channels), samples = split(region.axes[1], sizes[0]), region.axes[0] if graph.groups else samples
        within = [channels, *region.axes[2:]]
    elif region:  # of statistics, or of sums for each channel
        within = whole([1] * len(sizes))
        samples, groups = region.axes if len(region.axes) == 2 else (samples, split(region.axes[0], sizes[0])[0])
    return Part(graph, samples, groups), within
