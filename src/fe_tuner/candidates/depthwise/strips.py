"""A thread of a depthwise kernel works on a few neighbouring channels, along a strip of outputs in one row."""

import math
from typing import NamedTuple, Self

from ...ops.conv.axis import Axis, spatial_axes
from ...ops.conv.graph import Convolution

_LARGE_ELEMENTS = 2**21


def is_large(graph: Convolution) -> bool:
    """A small image wants many threads, and a large one long strips."""
    return graph.tensors[0].span > _LARGE_ELEMENTS


class Strips(NamedTuple):
    graph: Convolution
    width: int  # channels for each thread
    length: int  # of a strip

    @property
    def transposed(self) -> bool:
        return self.graph.op in ("conv_dgrad", "conv_transpose")

    @property
    def axes(self) -> list[Axis]:
        return spatial_axes(self.graph, self.transposed)

    @property
    def vectors(self) -> int:
        return self.graph.groups // self.width

    @property
    def taps(self) -> int:
        return math.prod(self.graph.filter_shape[2:])

    @property
    def strips(self) -> int:
        depth, height, row = self.axes
        return self.graph.image_shape[0] * depth.outputs * height.outputs * -(-row.outputs // self.length)

    def evened(self) -> Self:
        """The nearest whose width divides the channels, and whose strips share a row evenly in whole strides."""
        row = self.axes[-1]
        step, across = row.stride if self.transposed else 1, -(-row.outputs // self.length)
        width = math.gcd(self.width, self.graph.groups, 16 // self.graph.inputs[0].itemsize)
        return self._replace(width=width, length=-(-row.outputs // (across * step)) * step)
