"""The graph of a matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..epilogue import Epilogue
from ..product import Product
from ..tensor import Tensor, packed

if TYPE_CHECKING:
    from ..sampling import Memory


@dataclass(frozen=True, repr=False)
class Matmul(Product):
    a: tuple[int, ...]
    b: tuple[int, ...]
    dtype: str
    layout: str
    epilogue: Epilogue

    op = "matmul"
    channel_axis = -1

    @cached_property
    def factors(self) -> tuple[Tensor, ...]:
        order = [(1, 0), (0, 2, 1)][len(self.b) - 2] if self.layout == "nt" else None
        return packed("a", self.a, self.dtype), packed("b", self.b, self.dtype, order)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return (packed("c", (*self.a[:-1], self.b[-1]), self.out_dtype),)

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        return math.prod(self.a[:-1]), self.b[-1], self.a[-1]

    @property
    def arguments(self) -> dict[str, Any]:
        shapes = {"a": list(self.a), "b": list(self.b)}
        return shapes | self.epilogue.arguments | {"dtype": self.dtype, "layout": self.layout}

    def operand_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        if len(self.b) == 3:
            return list(tensor.shape), list(tensor.strides)
        # A batch that shares b is one tall matrix.
        return [1, math.prod(tensor.shape[:-1]), tensor.shape[-1]], [tensor.span, *tensor.strides[-2:]]

    def lower_product(self, pygraph: Any, first: Any, second: Any) -> Any:
        return pygraph.matmul(first, second)

    def sampled_sums(self, memory: Memory) -> tuple[tuple[Any, ...], tuple[Any, Any]]:
        from ..sampling import SAMPLE_ELEMENTS, Axis, count, grouped_product, mesh, sample, whole

        most = SAMPLE_ELEMENTS // self.sum_length
        batches, columns = sample([math.prod(self.a[:-2]), self.b[-1]], most)
        rows = sample([self.a[-2]], min(most // len(batches), SAMPLE_ELEMENTS // (4 * count([batches, columns]))))

        def reader(tensor: Tensor) -> Any:
            def read(batch: Axis, row: list[Axis], column: list[Axis]) -> Any:
                return memory.read(tensor, *(batch, row[0] + 0 * batch, column[0])[-len(tensor.shape) :])

            return read

        [batch], [row], [column] = mesh([batches], rows, [columns])
        sums = grouped_product(batches, rows, whole([self.sum_length]), [columns], *map(reader, self.factors))
        return (batch, row, column)[-len(self.a) :], sums
