"""The last step of a plan that lets an Inf or NaN reach outputs that do not depend on it, as 0 x Inf does.

It looks for outputs that are not finite, and computes those again by the definition. To read them all would take as
long as a fast plan. But they go bad in boxes of a known least size, so it reads a grid of sentinels that no such box
can miss.
"""

import math
from typing import Any, NamedTuple

from ..kernel import Kernel
from ..tensor import Tensor
from ..triton_kernel import Constant, Wide, divisor, epilogue_constants, triton_kernel
from .axis import spatial_axes
from .graph import Convolution

_SENTINEL_BITS = 8  # for a block
_FEWEST_BLOCKS = 128  # among which the rare work is shared
_LINE_BYTES = 64  # that are read together anyway
_REGISTERS = 64  # the scan needs many threads at once, and the rare work can spill


class Grid(NamedTuple):
    """The sentinels along one axis of the result. A tile has 2^bits of them, `distance` apart."""

    size: int
    stride: int
    distance: int
    is_aligned: bool  # whether boxes start at multiples of the distance. If not, a tile needs a sentinel at each end
    bits: int = 0

    @property
    def extent(self) -> int:
        return min(self.size, (2**self.bits - 1) * self.distance + (self.distance if self.is_aligned else 1))

    @property
    def tiles(self) -> int:
        return -(-self.size // self.extent)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.size, Wide(self.stride), self.extent, self.distance, self.bits, divisor(self.tiles)

    def doubled(self) -> "Grid":
        return self._replace(bits=self.bits + 1)


def least_box(graph: Convolution, merged_groups: int) -> list[int]:
    """The channels, depth, height and width of the outputs that go bad together, unless the result's edge cuts them.

    A group's channels always do. With `merged_groups`, so does all that one pixel reaches in so many groups, unless an
    activation makes numbers of some.
    """
    members = graph.result.shape[1] // graph.groups
    if graph.op == "conv_wgrad" or graph.epilogue.may_drop_nan:
        return [1, 1, 1, 1]
    if not merged_groups or not graph.epilogue.is_linear:
        return [members, 1, 1, 1]
    axes, is_forward = spatial_axes(graph), graph.op == "conv"
    spans = (1 if axis.dilation > 1 else max(1, axis.taps // (axis.stride if is_forward else 1)) for axis in axes)
    return [members * merged_groups, *spans]


def _grids(graph: Convolution, merged_groups: int) -> list[Grid]:
    """One for each axis, in the order of memory."""
    result, distances = graph.result, (1, *least_box(graph, merged_groups))
    grids = list(map(Grid, *_five(result), distances, (True, True, False, False, False)))
    grids.sort(key=lambda grid: (grid.size > 1, -grid.stride))
    for _ in range(_SENTINEL_BITS):
        gains = [grid.tiles / grid.doubled().tiles for grid in grids]
        axis = max(reversed(range(5)), key=gains.__getitem__)
        if gains[-1] > 1 and 2 ** grids[-1].bits * grids[-1].distance * result.itemsize < _LINE_BYTES:
            axis = 4
        if gains[axis] == 1 or math.prod(grid.tiles for grid in grids) < gains[axis] * _FEWEST_BLOCKS:
            break
        grids[axis] = grids[axis].doubled()
    return grids


def _five(tensor: Tensor) -> tuple[list[int], list[int]]:
    """The shape and the strides, with three spatial dimensions."""
    ones = [1] * (5 - len(tensor.shape))
    return [*tensor.shape[:2], *ones, *tensor.shape[2:]], [*tensor.strides[:2], *ones, *tensor.strides[2:]]


def _geometry(graph: Convolution) -> dict[str, Any]:
    """Every pass as one sum. An output is a row, a member of a group, and a place. A term is a channel and a place."""
    (shape, strides), (_, data), (weights_shape, weights) = map(_five, (graph.result, *graph.factors))
    channels, filters, axes = graph.channels, graph.filters, spatial_axes(graph)
    if graph.op == "conv":
        members, depth = filters, channels
        by_output = (data[0], channels * data[1], 0, data[1]), (0, filters * weights[0], weights[0], weights[1])
        reach = [(axis.inputs, axis.stride, axis.dilation, -axis.padding, 1) for axis in axes]
    elif graph.op == "conv_wgrad":  # whose rows are the channels, whose weights are dy, and whose depth is the batch
        members, depth = filters, weights_shape[0]
        shape[:2], strides[:2] = shape[1::-1], strides[1::-1]
        by_output = (data[1], channels * data[1], 0, data[0]), (0, filters * weights[1], weights[1], weights[0])
        reach = [(axis.inputs, axis.dilation, axis.stride, -axis.padding, 1) for axis in axes]
    else:
        members, depth = channels, filters
        by_output = (data[0], filters * data[1], 0, data[1]), (0, filters * weights[0], weights[1], weights[0])
        reach = [(axis.outputs, 1, -axis.dilation, axis.padding, axis.stride) for axis in axes]
    return {
        "shape": tuple(shape),
        "strides": tuple(map(Wide, strides)),
        "members": members,
        "terms": (depth, *weights_shape[2:]),
        "data_strides": tuple(map(Wide, (*by_output[0], *data[2:]))),
        "weight_strides": tuple(map(Wide, (*by_output[1], *weights[2:]))),
        "axes": tuple(reach),
    }


def mending_kernel(graph: Convolution, merged_groups: int) -> Kernel:
    """`merged_groups` is how many groups the plan takes as one, or 0 if it is unknown how the plan spreads a NaN."""
    grids, outputs = _grids(graph, merged_groups), 4 if graph.op == "conv_wgrad" else 16
    arguments = {
        **dict(zip(("data", "weights"), graph.factors)),
        "tensors": graph.operands + graph.outputs,
        "tiling": tuple(grid.arguments for grid in grids),
        **_geometry(graph),
        "TRANSPOSED": Constant(graph.op in ("conv_dgrad", "conv_transpose")),
        **epilogue_constants(graph.epilogue),
        "SENTINELS": Constant(2**_SENTINEL_BITS),
        "OUTPUTS": Constant(outputs),
        "TERMS": Constant(256 // outputs),
    }
    return triton_kernel("mending:mend_nonfinite", math.prod(grid.tiles for grid in grids), arguments, _REGISTERS)
