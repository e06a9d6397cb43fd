"""The graph of a norm's forward pass."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ...fusion.epilogue import Epilogue
from ..fused import Fused
from ..tensor import Tensor
from .groups import Grouped

DEFAULT_EPS = 1e-5
MOST_LANES = 1024  # vectors of channels that one block of threads can take
_PAST_ALL_OPERANDS = 100
_SMALLEST_EPS = 2.0**-126


def checked_eps(given: Any) -> float:
    if not _SMALLEST_EPS <= (eps := arguments.number("eps", given)) <= 1:
        raise ArgumentError(f"eps must be above 0 and at most 1, not {eps!r}")
    return eps


@dataclass(frozen=True, repr=False)
class Norm(Grouped, Fused):
    eps: float
    epilogue: Epilogue
    stats: bool  # whether the statistics are its last outputs
    given_stats: bool = False  # whether they are inputs

    channel_axis = 1

    @property
    def op(self) -> str:  # type: ignore[override]
        return self.kind

    @cached_property
    def result(self) -> Tensor:
        return self.image("y")

    @cached_property
    def core_inputs(self) -> tuple[Tensor, ...]:
        return self.image("x"), *self.statistics * self.given_stats, *self.weights

    @property
    def core_outputs(self) -> tuple[Tensor, ...]:
        return self.statistics if self.stats else ()

    @property
    def arguments(self) -> dict[str, Any]:
        settings = {"eps": self.eps != DEFAULT_EPS and self.eps, "stats": bool(self.groups) and self.stats}
        return self.arguments_with(settings | {"given_stats": self.given_stats}, self.epilogue.arguments)

    @property
    def is_in_cudnn(self) -> bool:
        """Whether cuDNN has it, as its instance norm."""
        is_plain = self.epilogue.is_empty and not (self.stats or self.given_stats)
        return self.group_channels == 1 and self.affine and is_plain

    def cudnn_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        batch, channels, pixels = (*self.x[:2], self.pixels) if len(tensor.shape) > 1 else (1, self.x[1], 1)
        strides = [1, channels, channels] if self.layout == "nhwc" else [pixels, 1, 1]
        return [batch, channels, pixels, 1], [channels * pixels, *strides]

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        if not self.is_in_cudnn:
            raise ValueError("cuDNN has only an affine instance norm with no epilogue and no statistics")
        eps = pygraph.tensor_scalar(self.eps, cudnn.scalar_type.RUNTIME_PARAM).set_uid(_PAST_ALL_OPERANDS)
        y, _, _ = pygraph.instancenorm(
            norm_forward_phase=cudnn.norm_forward_phase.INFERENCE,
            input=inputs["x"],
            scale=inputs["weight"],
            bias=inputs["bias"],
            epsilon=eps,
        )
        return [y]
