"""Inputs with a NaN in them, and the outputs that it must reach. It must reach no others."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .attention.graph import Attention
from .conv import reference as conv
from .conv.graph import Convolution
from .graph import Graph
from .matmul.graph import Matmul
from .sampling import Axis, Memory, read_integers, whole
from .tensor import Tensor


class Gap(NamedTuple):
    """NaN at every combination of `axes` in an input, which makes NaN of those of `reached` in the first output."""

    tensor: Tensor
    axes: list[Axis]
    reached: list[Axis]

    @property
    def dependents(self) -> int:
        return math.prod(map(len, self.reached))


def gaps(graph: Graph, memory: Memory) -> Iterator[Gap]:
    """Those worth trying, one at a time. Kernels multiply by zero at the edges, between phases and between groups."""
    if isinstance(graph, Convolution):
        shape = graph.factors[0].shape
        for place in dict.fromkeys(tuple(int(share * (size - 1)) for size in shape) for share in (0, 0.55, 1)):
            yield Gap(graph.factors[0], _at(place), conv.reached(graph, place))
    elif isinstance(graph, Matmul):
        place = tuple(size - 1 for size in graph.a)
        yield Gap(graph.factors[0], _at(place), [*_at(place[:-1]), np.arange(graph.b[-1])])
    elif isinstance(graph, Attention) and (graph.backward or graph.dropout):  # which `settle.cu` cannot compute again
        for tensor in graph.inputs:
            if len(tensor.shape) == 3 and (offsets := graph.offsets_of(tensor.name)):
                end = read_integers(memory, graph.tensors[offsets])[-1]
                if len(unowned := np.arange(end, tensor.shape[0])[:256]):
                    yield Gap(tensor, [unowned, *whole(tensor.shape[1:])], [np.arange(0)])


def _at(place: tuple[int, ...]) -> list[Axis]:
    return [np.array([index]) for index in place]
