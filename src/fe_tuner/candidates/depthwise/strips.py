"""A thread of a depthwise kernel works on a few neighbouring channels, along a strip of outputs in one row."""

import itertools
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

    @property
    def threads_in_part(self) -> int:
        """Those of a weight gradient that sum over the same strips."""
        return self.vectors * self.taps // self.axes[-1].taps

    @property
    def step(self) -> int:
        """The inputs from one strip's origin to the next one's."""
        stride = self.axes[-1].stride
        return self.length // stride if self.transposed else self.length * stride

    @property
    def last_origin(self) -> int:
        return (self.axes[-1].outputs - 1) // self.length * self.step

    @property
    def products(self) -> list[tuple[int, int, int]]:
        """A strip's output, the tap, and the input counted from the strip's origin, unless that is always padding."""
        row, last, found = self.axes[-1], self.last_origin, []
        for output, tap in itertools.product(range(self.length), range(row.taps)):
            if self.transposed:
                column, between = divmod(output + row.padding - tap * row.dilation, row.stride)
            else:
                column, between = output * row.stride - row.padding + tap * row.dilation, 0
            if not between and -last <= column < row.inputs:
                found.append((output, tap, column))
        return found

    @property
    def columns(self) -> list[int]:
        return sorted({column for _, _, column in self.products})

    def evened(self) -> Self:
        """The nearest whose width divides the channels, and whose strips share a row evenly in whole strides."""
        row = self.axes[-1]
        step, across = row.stride if self.transposed else 1, -(-row.outputs // self.length)
        width = math.gcd(self.width, self.graph.groups, 16 // self.graph.inputs[0].itemsize)
        return self._replace(width=width, length=-(-row.outputs // (across * step)) * step)
