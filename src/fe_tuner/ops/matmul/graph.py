"""The graph of a matrix product."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...fusion.epilogue import Epilogue
from ..product import Product
from ..tensor import Tensor, packed


@dataclass(frozen=True, repr=False)
class Matmul(Product):
    a: tuple[int, ...]
    b: tuple[int, ...]
    dtype: str
    layout: str
    epilogue: Epilogue
    outer_strides: tuple[int, ...] = ()  # for a form: the two of each of a, b and c that are not 1
    float32_result: bool = False  # for a form
    out_dtype: str | None = None

    op = "matmul"
    channel_axis = -1

    @cached_property
    def factors(self) -> tuple[Tensor, ...]:
        order = [(1, 0), (0, 2, 1)][len(self.b) - 2] if self.layout == "nt" else None
        return self._strided(packed("a", self.a, self.dtype)), self._strided(packed("b", self.b, self.dtype, order))

    @cached_property
    def result(self) -> Tensor:
        dtype = "float32" if self.float32_result else self.out_dtype or self.dtype
        return self._strided(packed("c", (*self.a[:-1], self.b[-1]), dtype))

    def _strided(self, tensor: Tensor) -> Tensor:
        if not self.outer_strides:
            return tensor
        batch, line = self.outer_strides[2 * "abc".index(tensor.name) :][:2]
        is_transposed = tensor.name == "b" and self.layout == "nt"
        return tensor._replace(strides=(batch, 1, line) if is_transposed else (batch, line, 1))

    @property
    def form_settings(self) -> dict[str, Any]:
        settings = {"outer_strides": list(self.outer_strides), "float32_result": self.float32_result}
        return {name: value for name, value in settings.items() if value}

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        return math.prod(self.a[:-1]), self.b[-1], self.a[-1]

    @property
    def multiplies(self) -> int:
        return math.prod(self.product_sizes)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"a": list(self.a), "b": list(self.b)} | self.shared_arguments

    def operand_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        if len(self.b) == 3:
            return list(tensor.shape), list(tensor.strides)
        # A batch that shares b is one tall matrix.
        return [1, math.prod(tensor.shape[:-1]), tensor.shape[-1]], [tensor.span, *tensor.strides[-2:]]

    def lower_product(self, pygraph: Any, first: Any, second: Any) -> Any:
        return pygraph.matmul(first, second)
