"""What may follow a convolution or a matrix product: scales, biases, a residual and an activation."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import arguments
from ..errors import ArgumentError
from .tensor import dtype_name, is_fp8

ACTIVATIONS = {
    **{name: name for name in ("relu", "relu6", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")},
    **{name: name for name in ("hardswish", "hardsigmoid", "elu", "mish")},
    "leakyrelu": "leaky_relu",
    "swish": "silu",
}
DEFAULT_SLOPE = 0.01
TERMS = ("bias", "residual", "channel_scale", "sample_bias")  # in the order in which a plan takes them
_FLAGS = ("bias", "residual", "residual_last", "channel_scale", "sample_bias")


class Epilogue(NamedTuple):
    """activation(product * channel_scale + bias + sample_bias + residual), or with the residual added last."""

    bias: bool = False
    residual: bool = False
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    out_dtype: str | None = None  # of an FP8 product, if it is not that of the operands
    residual_last: bool = False
    channel_scale: bool = False
    sample_bias: bool = False
    bias_dtype: str | None = None  # "float32", if the result is narrower

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    @property
    def is_classic(self) -> bool:
        """Whether cuDNN has precompiled convolutions that end with it."""
        plain = not (self.residual_last or self.channel_scale or self.sample_bias or self.bias_dtype)
        return plain and self.bias and self.activation in (None, "relu")

    def lower_activation(self, pygraph: Any, value: Any) -> Any:
        if self.activation in ("relu6", "sigmoid", "tanh", "elu"):
            # Directly after a bias, these would be taken for the classic fusion, and get only its slowest engines.
            value = pygraph.identity(value)
        if self.activation == "relu6":
            return pygraph.relu(value, lower_clip=0.0, upper_clip=6.0)
        if self.activation == "leaky_relu":
            return pygraph.relu(value, negative_slope=self.negative_slope)
        if self.activation == "mish":
            return pygraph.mul(value, pygraph.tanh(pygraph.softplus(value)))
        if self.activation in ("hardsigmoid", "hardswish"):
            # Clipping from both sides makes a constant. With scalar operands, several engines give wrong values.
            sixth, half = (pygraph.relu(value, lower_clip=each, upper_clip=each) for each in (1 / 6, 0.5))
            gate = pygraph.relu(pygraph.add(pygraph.mul(value, sixth), half), lower_clip=0.0, upper_clip=1.0)
            return pygraph.mul(value, gate) if self.activation == "hardswish" else gate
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
            "hardsigmoid": lambda: xp.minimum(xp.maximum(x / 6.0 + 0.5, 0.0), 1.0),
            "hardswish": lambda: x * xp.minimum(xp.maximum(x / 6.0 + 0.5, 0.0), 1.0),
            "elu": lambda: xp.maximum(x, 0.0) + xp.exp(xp.minimum(x, 0.0)) - 1.0,
            "mish": lambda: x * xp.tanh(xp.log(1.0 + xp.exp(xp.minimum(x, 40.0)))),
        }
        return functions[self.activation]()

    @property
    def is_bounded(self) -> bool:
        """Whether the activation makes a number of Inf."""
        return self.activation in ("relu6", "sigmoid", "hardsigmoid", "tanh")

    @property
    def lifts_small_values(self) -> bool:
        """Whether the activation turns small sums into large values, whose own rounding then counts."""
        return self.activation in ("sigmoid", "hardsigmoid")


def _erf(xp: Any, x: Any) -> Any:
    """The error function, which NumPy lacks, by a series of positive terms. Past 5 it is within 2e-12 of 1."""
    x = xp.minimum(xp.maximum(x, -5.0), 5.0)
    square, total = x * x, 1.0
    for n in range(80, 0, -1):
        total = 1.0 + total * square * (2 / (2 * n + 1))
    return 2 / math.sqrt(math.pi) * x * total * xp.exp(square * -1.0)


def checked_epilogue(dtype: str, **given: Any) -> Epilogue:
    """The epilogue for a builder's arguments, which are named like its fields."""
    flags = {name: arguments.flag(name, given[name]) for name in _FLAGS if name in given}
    activation, out_dtype = given.get("activation"), given.get("out_dtype")
    if activation is not None:
        activation = arguments.choice("activation", activation, ACTIVATIONS)
    slope = arguments.number("negative_slope", given["negative_slope"])
    if slope != DEFAULT_SLOPE and activation != "leaky_relu":
        raise ArgumentError("negative_slope needs activation='leaky_relu'")
    if not 0 <= slope <= 1:
        raise ArgumentError(f"negative_slope must lie between 0 and 1, not {given['negative_slope']!r}")
    out_dtype = dtype if out_dtype is None else dtype_name(out_dtype, "out_dtype")
    if out_dtype != dtype and not is_fp8(dtype):
        raise ArgumentError(f"out_dtype can differ from dtype only for FP8 operands, not for {dtype}")
    epilogue = Epilogue(activation=activation, negative_slope=slope)._replace(**flags)  # type: ignore[arg-type]
    if epilogue.residual and is_fp8(out_dtype):
        raise ArgumentError("residual has the output's dtype, so with FP8 it needs an out_dtype such as bfloat16")
    if epilogue.residual_last and not (epilogue.residual and activation):
        raise ArgumentError("residual_last needs residual=True and an activation")
    if is_fp8(dtype) and (epilogue.channel_scale or epilogue.sample_bias):
        raise ArgumentError("dtype cannot be FP8 with channel_scale or sample_bias")
    bias_dtype = wider_dtype("bias_dtype", given.get("bias_dtype"), "float32" if is_fp8(out_dtype) else out_dtype)
    if given.get("bias_dtype") is not None and not epilogue.bias:
        raise ArgumentError("bias_dtype needs bias=True")
    return epilogue._replace(out_dtype=None if out_dtype == dtype else out_dtype, bias_dtype=bias_dtype)


def wider_dtype(name: str, value: Any, usual: str) -> str | None:
    """The dtype of a vector for each channel: "float32", or None for its usual one."""
    dtype = usual if value is None else dtype_name(value, name)
    if dtype not in (usual, "float32"):
        raise ArgumentError(f"{name} must be {' or '.join(dict.fromkeys((usual, 'float32')))}, not {dtype}")
    return None if dtype == usual else dtype
