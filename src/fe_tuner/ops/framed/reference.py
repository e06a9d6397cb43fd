"""The inner graph's reference, on a view of the memory in which the slices have no gaps and the prologue is applied."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import NoPlanError
from ...fusion.to_float64 import outputs_of
from ..conv import reference as of_inner
from ..finished import read_operands
from ..graph import Graph
from ..missing_data import Gap
from ..product_reference import factor_deviation
from ..sampling import Expected, Memory, Region
from ..tensor import DTYPES, Tensor
from .draws import suitable_draws
from .graph import INPUT, Framed


class _Inside:
    """The memory as the inner graph sees it."""

    def __init__(self, graph: Framed, memory: Memory) -> None:
        self.xp, self._graph, self._memory = memory.xp, graph, memory

    def read(self, tensor: Tensor, *indices: Any) -> Any:
        values = self._memory.read(self._graph.tensors[tensor.name], *indices)
        if tensor.name != INPUT or self._graph.prologue.is_empty:
            return values
        values = _rounded(self.xp, _prologue(self._graph, self._memory, values, indices), tensor.dtype)
        for index, size in zip(map(np.asarray, indices), tensor.shape):  # padding is added after the prologue
            values = self.xp.where(self.xp.asarray((index >= 0) & (index < size)), values, 0.0)
        return values

    def write(self, tensor: Tensor, values: Any, *indices: Any) -> None:
        self._memory.write(self._graph.tensors[tensor.name], values, *indices)

    def randomize(self, tensor: Tensor, mean: float = 0.0, deviation: float = 1.0) -> None:
        self._memory.randomize(self._graph.tensors[tensor.name], mean, deviation)

    def dropout_mask(self, dumping: Graph) -> Tensor:
        return self._memory.dropout_mask(dumping)


def _prologue(graph: Framed, memory: Memory, x: Any, indices: tuple[Any, ...]) -> Any:
    operands = read_operands(memory, graph.prologue, graph.prologue_operands, indices, graph.inner.channel_axis)
    return outputs_of(graph.prologue, memory.xp, x, operands)[0]


@np.errstate(all="ignore")
def _rounded(xp: Any, values: Any, dtype: str) -> Any:
    """To the nearest number with the dtype's digits, without the dtype itself, which CuPy may lack."""
    exponents = xp.floor(xp.log2(xp.maximum(abs(values), DTYPES[dtype].smallest_normal)))
    step = xp.exp2(exponents) * (2 * DTYPES[dtype].rounding)
    return xp.where(xp.isfinite(values), xp.rint(values / step) * step, values)


def fill_inputs(graph: Framed, memory: Memory, hard: bool) -> None:
    of_inner.fill_inputs(graph.inner, _Inside(graph, memory), hard)
    if graph.prologue.is_empty:
        return
    if not (draws := suitable_draws(graph.prologue, graph.dtype)):
        raise NoPlanError(f"{graph!r} cannot be checked: its prologue overflows, vanishes or is NaN on all test inputs")
    x, w = graph.own(graph.inner.factors)
    memory.randomize(x, *draws.x)
    memory.randomize(w, deviation=factor_deviation(graph.inner) ** 2 / draws.size)  # so the sums keep their size
    for tensor in graph.prologue_operands:
        memory.randomize(tensor, *draws.operands)


def expected(graph: Framed, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    found = of_inner.expected(graph.inner, _Inside(graph, memory), tf32, region)
    return [each._replace(tensor=tensor) for each, tensor in zip(found, graph.outputs, strict=True)]


def gaps(graph: Framed, memory: Memory) -> Iterator[Gap]:
    """The inner graph's, with a NaN in the place of an Inf that the prologue does not pass on."""
    for gap in of_inner.gaps(graph.inner, _Inside(graph, memory)):
        after = _prologue(graph, memory, memory.xp.asarray([gap.value]), tuple(gap.axes))
        value = gap.value if math.isinf(float(after[0])) else math.nan
        yield gap._replace(value=value, tensor=graph.tensors[gap.tensor.name])
