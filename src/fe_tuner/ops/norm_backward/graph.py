"""The graph of a norm's backward pass."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ...fusion.epilogue import Epilogue, Operand
from ..fused import operand_tensors
from ..norm.groups import Grouped
from ..tensor import Tensor, packed

DY = Operand("dy", "element")


@dataclass(frozen=True, repr=False)
class NormBackward(Grouped):
    gradient: Epilogue  # that of the norm's result `y`, which is its core. `DY` is its first operand
    keep_gradient: bool  # whether that is an output too
    residual: bool  # whether the last input is added to dx
    given_sums: bool = False  # whether dweight and dbias are inputs
    dx_sum: bool = False  # whether the last output is the sum of dx for each channel

    is_in_cudnn = False

    @property
    def op(self) -> str:  # type: ignore[override]
        return f"{self.kind}_backward"

    @cached_property
    def core_inputs(self) -> tuple[Tensor, ...]:
        return self.image(DY.name), self.image("x"), *self.statistics, *self.weights, *self.sums * self.given_sums

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        """The tensor of each of the gradient's operands."""
        dy, others = self.core_inputs[0], (*self.core_inputs, *self.residuals, *self.outputs)
        return dy, *operand_tensors(self.gradient.operands[1:], others, dy, 1)

    @property
    def residuals(self) -> tuple[Tensor, ...]:
        return (self.image("residual"),) * self.residual

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return *self.core_inputs, *self.operands[1:], *self.residuals

    @cached_property
    def sums(self) -> tuple[Tensor, ...]:
        """For each channel: that of the gradient times the normalized x, and that of the gradient."""
        return tuple(packed(name, self.x[1:2], "float32") for name in ("dweight", "dbias"))

    @property
    def weight_gradients(self) -> tuple[Tensor, ...]:
        """Those among the outputs."""
        return self.sums if self.affine and not self.given_sums else ()

    @property
    def kept(self) -> tuple[Tensor, ...]:
        return (self.image("gradient"),) * self.keep_gradient

    @property
    def dx_sums(self) -> tuple[Tensor, ...]:
        return (packed("dx_sum", self.x[1:2], "float32"),) * self.dx_sum

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.image("dx"), *self.weight_gradients, *self.kept, *self.dx_sums

    @property
    def anonymous(self) -> Self:
        names = [DY.name, *(f"a{place}" for place in range(1, len(self.gradient.operands)))]
        return dataclasses.replace(self, gradient=self.gradient.renamed(names))

    @property
    def arguments(self) -> dict[str, Any]:
        settings = {
            "gradient": self.gradient.text != DY.name and self.gradient.text,
            "operands": {each.name: each.words for each in self.gradient.operands[1:]},
            "keep_gradient": self.keep_gradient,
            "residual": self.residual,
            "given_sums": self.given_sums,
            "dx_sum": self.dx_sum,
        }
        return self.arguments_with(settings, {})

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        raise ValueError(f"only our own kernels run {self.op}")
