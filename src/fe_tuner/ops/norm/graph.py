"""The graph of a group norm."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...fusion.epilogue import Epilogue
from ..fused import Fused
from ..tensor import DTYPES, Tensor, packed

DEFAULT_EPS = 1e-5
MOST_LANES = 1024  # vectors of channels that one block of threads can take
_PAST_ALL_OPERANDS = 100


@dataclass(frozen=True, repr=False)
class GroupNorm(Fused):
    x: tuple[int, ...]
    groups: int
    eps: float
    affine: bool
    epilogue: Epilogue
    dtype: str
    layout: str
    affine_dtype: str | None = None  # "float32", if the result is narrower

    op = "group_norm"
    channel_axis = 1

    @property
    def has_forms(self) -> bool:
        return False

    @property
    def can_use_tf32(self) -> bool:
        return False

    @property
    def group_channels(self) -> int:
        return self.x[1] // self.groups

    @property
    def pixels(self) -> int:
        return math.prod(self.x[2:])

    def widest_vector(self, run: int) -> int:
        """How many elements can move as one, of a run of neighbours."""
        return math.gcd(16 // DTYPES[self.dtype].itemsize, run)

    @cached_property
    def result(self) -> Tensor:
        order = (0, *range(2, len(self.x)), 1) if self.layout == "nhwc" else None
        return packed("y", self.x, self.dtype, order)

    @cached_property
    def core_inputs(self) -> tuple[Tensor, ...]:
        affine = [
            packed(name, self.x[1:2], self.affine_dtype or self.dtype) for name in ("weight", "bias") if self.affine
        ]
        return (self.result._replace(name="x"), *affine)

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        return self.x[0] * self.groups, 1, self.group_channels * self.pixels

    @property
    def arguments(self) -> dict[str, Any]:
        values: dict[str, Any] = {"x": list(self.x), "groups": self.groups}
        if self.eps != DEFAULT_EPS:
            values["eps"] = self.eps
        if not self.affine:
            values["affine"] = False
        if self.affine_dtype:
            values["affine_dtype"] = self.affine_dtype
        return values | self.epilogue.arguments | {"dtype": self.dtype, "layout": self.layout}

    @property
    def is_in_cudnn(self) -> bool:
        """Whether cuDNN has it, as its instance norm."""
        return self.group_channels == 1 and self.affine and self.epilogue.is_empty

    def cudnn_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        batch, channels, pixels = (*self.x[:2], self.pixels) if len(tensor.shape) > 1 else (1, self.x[1], 1)
        strides = [1, channels, channels] if self.layout == "nhwc" else [pixels, 1, 1]
        return [batch, channels, pixels, 1], [channels * pixels, *strides]

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        if not self.is_in_cudnn:
            raise ValueError("cuDNN has only an affine instance norm with no epilogue")
        eps = pygraph.tensor_scalar(self.eps, cudnn.scalar_type.RUNTIME_PARAM).set_uid(_PAST_ALL_OPERANDS)
        y, _, _ = pygraph.instancenorm(
            norm_forward_phase=cudnn.norm_forward_phase.INFERENCE,
            input=inputs["x"],
            scale=inputs["weight"],
            bias=inputs["bias"],
            epsilon=eps,
        )
        return [y]
