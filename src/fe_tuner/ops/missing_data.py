"""Inputs with an Inf or NaN in them, and the outputs that it may reach. It must reach no others."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..fusion.epilogue import Epilogue
from ..fusion.to_float64 import keeps_an_infinity
from .attention.graph import Attention
from .conv import reference as conv
from .conv.graph import Convolution
from .graph import Graph
from .matmul.graph import Matmul
from .sampling import Axis, Memory, read_integers, whole
from .tensor import Tensor, is_fp8

_MANY = 32  # outputs, of which an Inf is sure to make one positive


class Gap(NamedTuple):
    """A value at every combination of `axes` in an input. In each output, those of `reached` depend on it."""

    value: float
    tensor: Tensor
    axes: list[Axis]
    reached: list[Axis]
    epilogue: Epilogue = Epilogue()

    @property
    def dependents(self) -> int:
        return math.prod(map(len, self.reached))

    @property
    def fewest(self) -> int:
        """How many of them cannot be finite in the first output. A function may make a number of either Inf."""
        if math.isnan(self.value) or self.epilogue.is_linear:
            return self.dependents
        return int(self.dependents >= _MANY and keeps_an_infinity(self.epilogue))


def gaps(graph: Graph, memory: Memory) -> Iterator[Gap]:
    """Those worth trying, one at a time.

    Kernels multiply by zero at the edges, between phases and between groups. Some also round Inf to the largest number.
    """
    if isinstance(graph, Convolution | Matmul):
        first = graph.factors[0]
        for share, value in ((0, math.nan), (0.55, math.nan if is_fp8(graph.dtype) else math.inf), (1, math.nan)):
            place = tuple(int(share * (size - 1)) for size in first.shape)
            if isinstance(graph, Matmul):
                reached = [*_at(place[:-1]), np.arange(graph.b[-1])]
            else:
                reached = conv.reached(graph, place)
            yield Gap(value, first, _at(place), reached, graph.epilogue)
    elif isinstance(graph, Attention) and (graph.backward or graph.dropout):  # which `settle.cu` cannot compute again
        for tensor in graph.inputs:
            if len(tensor.shape) == 3 and (offsets := graph.offsets_of(tensor.name)):
                end = read_integers(memory, graph.tensors[offsets])[-1]
                if len(unowned := np.arange(end, tensor.shape[0])[:256]):
                    yield Gap(math.nan, tensor, [unowned, *whole(tensor.shape[1:])], [np.arange(0)])


def _at(place: tuple[int, ...]) -> list[Axis]:
    return [np.array([index]) for index in place]
