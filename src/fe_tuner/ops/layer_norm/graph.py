"""The graphs of a layer norm's two passes. The backward pass computes the statistics again, so none are saved."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...fusion.epilogue import Epilogue
from ..fused import Fused
from ..graph import Graph
from ..norm.graph import DEFAULT_EPS
from ..tensor import Tensor, packed

MOST_CHANNELS = 8192  # which a block can keep in its registers


@dataclass(frozen=True, repr=False)
class Rows(Graph):
    """What both passes share. An RMS norm subtracts no mean, and has no bias."""

    x: tuple[int, ...]
    rms: bool
    eps: float
    affine: bool
    dtype: str
    affine_dtype: str | None  # "float32", if the result is narrower

    layout = "rows"
    has_forms = can_use_tf32 = is_in_cudnn = False

    @property
    def rows(self) -> int:
        return math.prod(self.x[:-1])

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        return self.rows, 1, self.x[-1]

    @cached_property
    def weights(self) -> tuple[Tensor, ...]:
        names = ("weight", "bias")[: self.affine * (2 - self.rms)]
        return tuple(packed(name, self.x[-1:], self.affine_dtype or self.dtype) for name in names)

    def arguments_with(self, own: dict[str, Any]) -> dict[str, Any]:
        settings = {"rms": self.rms, "eps": self.eps != DEFAULT_EPS and self.eps, "affine_dtype": self.affine_dtype}
        given = {name: value for name, value in (settings | own).items() if value is not False and value is not None}
        return {"x": list(self.x), **given, **({} if self.affine else {"affine": False}), "dtype": self.dtype}

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        raise ValueError(f"only our own kernels run {self.op}")


@dataclass(frozen=True, repr=False)
class LayerNorm(Rows, Fused):
    epilogue: Epilogue

    op, channel_axis = "layer_norm", -1

    @cached_property
    def result(self) -> Tensor:
        return packed("y", self.x, self.dtype)

    @cached_property
    def core_inputs(self) -> tuple[Tensor, ...]:
        return packed("x", self.x, self.dtype), *self.weights

    @property
    def arguments(self) -> dict[str, Any]:
        return self.arguments_with(self.epilogue.arguments)


@dataclass(frozen=True, repr=False)
class LayerNormBackward(Rows):
    dx_sum: bool  # whether the last output is the sum of dx for each channel

    op = "layer_norm_backward"

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return packed("dy", self.x, self.dtype), packed("x", self.x, self.dtype), *self.weights[:1]

    @cached_property
    def sums(self) -> tuple[Tensor, ...]:
        names = [f"d{tensor.name}" for tensor in self.weights] + ["dx_sum"] * self.dx_sum
        return tuple(packed(name, self.x[-1:], "float32") for name in names)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return packed("dx", self.x, self.dtype), *self.sums

    @property
    def arguments(self) -> dict[str, Any]:
        return self.arguments_with({"dx_sum": self.dx_sum})
