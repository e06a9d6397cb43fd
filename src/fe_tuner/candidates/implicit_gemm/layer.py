"""A forward convolution as the kernels in `kernels/gemm/` take it."""

import math
from typing import Any, NamedTuple

from ...ops.conv.axis import Axis
from ...ops.conv.graph import Convolution
from ...ops.kernel import Kernel
from ...ops.norm.statistics import partial_sums
from ...ops.summed.graph import Summed
from ...ops.summed.kernels import merging_kernel, terms_constant
from ...ops.triton_kernel import Constant, divisor, epilogue_constants
from ...program import Choice, Program

PIECE_BYTES = 16  # channels and filters come in whole pieces
_WIDEST_SET = 64  # channels or filters. Beyond that, the products of zeros cost more than whole lines of memory save


def axis_arguments(axis: Axis) -> tuple[Any, ...]:
    return axis.inputs, divisor(axis.taps), divisor(axis.outputs), axis.stride, axis.padding, axis.dilation


class Layer(NamedTuple):
    """A convolution whose groups are taken in sets of `merged`. Its kernel may also make the sums of `summed`."""

    graph: Convolution
    merged: int
    summed: Summed | None = None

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

    @property
    def sums(self) -> int:
        """How many it keeps for each channel."""
        return len(self.summed.totals) if self.summed else 0

    def column_blocks(self, columns: int) -> int:
        return -(-self.filters // columns)

    def filter_sets(self, columns: int) -> int:
        """How many blocks it takes to have every filter once."""
        return self.sets * self.column_blocks(columns)

    def arguments(self, operands: tuple[str, ...], columns: int, parts: int) -> dict[str, Any]:
        """The first arguments of either kernel, and the constants that both have. Any sums come in `parts`."""
        graph, piece = self.graph, PIECE_BYTES // self.graph.result.itemsize
        if self.summed:
            operands = operands[:2] + self.summed.tensor_names[2 : -len(self.summed.totals)]
        tensors = [own._replace(name=name) for own, name in zip(graph.inputs + graph.outputs, operands, strict=True)]
        return {
            "image": tensors[0],
            "filters": tensors[1],
            "tensors": tuple(tensors[2:]),
            **({"partials": partial_sums(self.summed.channels, parts)} if self.summed else {}),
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
            **(terms_constant(self.summed) if self.summed else {}),
            "COLUMNS": Constant(columns),
        }

    def program(self, kernel: Kernel, parts: int, kind: str, words: str, **tiling: int) -> Program:
        """`words` are a template for the tiling and `groups`. The zeros between merged groups spread an Inf."""
        choice = Choice.of(kind, words, **tiling, groups=self.merged)
        if self.summed:
            partials = partial_sums(self.summed.channels, parts)
            steps = kernel, merging_kernel(self.summed, partials)
            return Program(steps, ((partials.name, partials.nbytes),), (choice,))
        return Program((kernel,), choices=(choice,), spreads_nonfinite=self.merged > 1, merged_groups=self.merged)


def layers(graph: Convolution) -> list[Layer]:
    """The graph with its groups apart, and in each size of set that may pay."""
    most = max(1, _WIDEST_SET // max(graph.channels, graph.filters))
    return [Layer(graph, merged) for merged in range(1, most + 1) if graph.groups % merged == 0]
