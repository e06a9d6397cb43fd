"""What may follow a convolution or a matrix product: FP8's scales, a bias, a residual and an activation."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import arguments
from ..errors import ArgumentError
from .tensor import dtype_name, is_fp8

ACTIVATIONS = {
    **{name: name for name in ("relu", "relu6", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")},
    "leakyrelu": "leaky_relu",
    "swish": "silu",
}
DEFAULT_SLOPE = 0.01


class Epilogue(NamedTuple):
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    out_dtype: str | None = None  # of an FP8 product, if it is not that of the operands

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    @property
    def is_classic(self) -> bool:
        """Whether cuDNN has precompiled convolutions that end with it."""
        return self.bias and self.activation in (None, "relu")

    def lower_activation(self, pygraph: Any, value: Any) -> Any:
        if self.activation in ("relu6", "sigmoid", "tanh"):
            # Directly after a bias, these would be taken for the classic fusion, and get only its slowest engines.
            value = pygraph.identity(value)
        if self.activation == "relu6":
            return pygraph.relu(value, lower_clip=0.0, upper_clip=6.0)
        if self.activation == "leaky_relu":
            return pygraph.relu(value, negative_slope=self.negative_slope)
        names = {"gelu_tanh": "gelu_approx_tanh", "silu": "swish"}
        return getattr(pygraph, names.get(self.activation, self.activation))(value) if self.activation else value

    def activate(self, xp: Any, x: Any) -> Any:
        """Apply the activation to a float64 array."""
        functions: dict[str | None, Callable[[], Any]] = {
            None: lambda: x,
            "relu": lambda: xp.maximum(x, 0.0),
            "relu6": lambda: xp.minimum(xp.maximum(x, 0.0), 6.0),
            "leaky_relu": lambda: xp.maximum(x, x * self.negative_slope),
            "gelu": lambda: 0.5 * x * (1.0 + _erf(xp, x * math.sqrt(0.5))),
            "gelu_tanh": lambda: 0.5 * x * (1.0 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
            "silu": lambda: 0.5 * x * (1.0 + xp.tanh(0.5 * x)),
            "sigmoid": lambda: 0.5 * (1.0 + xp.tanh(0.5 * x)),
            "tanh": lambda: xp.tanh(x),
        }
        return functions[self.activation]()


def _erf(xp: Any, x: Any) -> Any:
    """The error function, which NumPy lacks, by a series of positive terms. Past 5 it is within 2e-12 of 1."""
    x = xp.minimum(xp.maximum(x, -5.0), 5.0)
    square, total = x * x, 1.0
    for n in range(80, 0, -1):
        total = 1.0 + total * square * (2 / (2 * n + 1))
    return 2 / math.sqrt(math.pi) * x * total * xp.exp(square * -1.0)


def checked_epilogue(
    dtype: str, bias: Any, residual: Any, activation: Any, negative_slope: Any, out_dtype: Any = None
) -> Epilogue:
    if activation is not None:
        activation = arguments.choice("activation", activation, ACTIVATIONS)
    slope = arguments.number("negative_slope", negative_slope)
    if slope != DEFAULT_SLOPE and activation != "leaky_relu":
        raise ArgumentError("negative_slope needs activation='leaky_relu'")
    if not 0 <= slope <= 1:
        raise ArgumentError(f"negative_slope must lie between 0 and 1, not {negative_slope!r}")
    out_dtype = dtype if out_dtype is None else dtype_name(out_dtype, "out_dtype")
    if out_dtype != dtype and not is_fp8(dtype):
        raise ArgumentError(f"out_dtype can differ from dtype only for FP8 operands, not for {dtype}")
    if arguments.flag("residual", residual) and is_fp8(out_dtype):
        raise ArgumentError("residual has the output's dtype, so with FP8 it needs an out_dtype such as bfloat16")
    bias = arguments.flag("bias", bias)
    return Epilogue(bias, residual, activation, slope, None if out_dtype == dtype else out_dtype)
