"""A forward convolution as the kernels in `kernels/gemm/` take it."""

import math
from typing import Any, NamedTuple

from ...ops.conv.axis import Axis
from ...ops.conv.graph import Convolution
from ...ops.kernel import Kernel
from ...ops.triton_kernel import Constant, divisor, epilogue_constants
from ...program import Choice, Program

PIECE_BYTES = 16  # channels and filters come in whole pieces
_WIDEST_SET = 64  # channels or filters. Beyond that, the products of zeros cost more than whole lines of memory save


def axis_arguments(axis: Axis) -> tuple[Any, ...]:
    return axis.inputs, divisor(axis.taps), divisor(axis.outputs), axis.stride, axis.padding, axis.dilation


class Layer(NamedTuple):
    """A convolution whose groups are taken in sets of `merged`."""

    graph: Convolution
    merged: int

    @property
    def sets(self) -> int:
        return self.graph.groups // self.merged

    @property
    def channels(self) -> int:
        """Those of a set."""
        return self.graph.channels * self.merged

    @property
    def filters(self) -> int:
        """Those of a set."""
        return self.graph.filters * self.merged

    @property
    def rows(self) -> int:
        return self.graph.product_sizes[0]

    @property
    def taps(self) -> int:
        return math.prod(self.graph.filter_shape[2:])

    def column_blocks(self, columns: int) -> int:
        return -(-self.filters // columns)

    def filter_sets(self, columns: int) -> int:
        """How many blocks it takes to have every filter once."""
        return self.sets * self.column_blocks(columns)

    def arguments(self, operands: tuple[str, ...], columns: int) -> dict[str, Any]:
        """The first arguments of either kernel, and the constants that both have."""
        graph, piece = self.graph, PIECE_BYTES // self.graph.result.itemsize
        tensors = [own._replace(name=name) for own, name in zip(graph.inputs + graph.outputs, operands, strict=True)]
        return {
            "image": tensors[0],
            "filters": tensors[1],
            "tensors": tuple(tensors[2:]),
            "sets": divisor(self.sets),
            "column_blocks": divisor(self.column_blocks(columns)),
            "pixel_pieces": graph.image_shape[1] // piece,
            "set_pieces": divisor(self.channels // piece),
            "group": (graph.channels // piece, divisor(graph.filters)),
            "result": (
                self.filters // piece,
                graph.filter_shape[0] // piece,
                divisor(self.rows // graph.image_shape[0]),
            ),
            "MERGES": Constant(self.merged > 1),
            **epilogue_constants(graph.epilogue),
            "COLUMNS": Constant(columns),
        }

    def program(self, kernel: Kernel, kind: str, words: str, **tiling: int) -> Program:
        """`words` are a template for the tiling and `groups`. The zeros between merged groups spread an Inf."""
        choice = Choice.of(kind, words, **tiling, groups=self.merged)
        return Program((kernel,), choices=(choice,), spreads_nonfinite=self.merged > 1, merged_groups=self.merged)


def layers(graph: Convolution) -> list[Layer]:
    """The graph with its groups apart, and in each size of set that may pay."""
    most = max(1, _WIDEST_SET // max(graph.channels, graph.filters))
    return [Layer(graph, merged) for merged in range(1, most + 1) if graph.groups % merged == 0]
