"""The table of pointwise functions. A row is all that the syntax, the emitters and the backend know of one."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Function(NamedTuple):
    """A function, and how each target computes it. A target with no entry computes the `definition`.

    Every way must keep a NaN, which `fmaxf` and its like do not. Only `where` may drop one, as ReLU's gradient does.
    """

    definition: str = ""  # an expression of the parameters
    parameters: tuple[str, ...] = ("x",)
    float64: Callable[..., Any] | None = None  # takes NumPy or CuPy, and then the arguments
    triton: str = ""  # assignments and then the result, between semicolons
    cuda: str = ""  # the same, where Triton's text will not do. ops/quick_math.cuh has what CUDA knows of `tl`
    cudnn: str | Callable[..., Any] = ""  # a method of the pygraph, or a function of it and the arguments
    aten: str = ""  # PyTorch's operator, which runs it there and by which the backend recognizes it
    aten_settings: Mapping[str, Any] = {}  # those of the operator's arguments that are not at their defaults
    is_steep: bool = False  # whether its slope can be well above 1, so that it magnifies errors


def _operator(symbol: str, name: str, float64: Callable[..., Any], is_steep: bool = False) -> Function:
    return Function("", ("a", "b"), float64, f"a {symbol} b", "", name, name, is_steep=is_steep)


def _elementary(name: str, cuda: str = "", is_steep: bool = False) -> Function:
    """One that has the same name everywhere."""
    code = f"tl.{name}(x)", cuda or f"{name}f(x)"
    return Function("", ("x",), lambda xp, x: getattr(xp, name)(x), *code, name, name, is_steep=is_steep)


def _extreme(name: str, comparison: str) -> Function:
    code = f"tl.{name}(a, b, tl.PropagateNan.ALL)", f"a {comparison} b || a != a ? a : b"
    return Function("", ("a", "b"), lambda xp, a, b: getattr(xp, name)(a, b), *code, name[:3], name)


def _wave(name: str, lead: float) -> Function:
    """sin(x + lead * pi), with no branch. The libraries' has a long one, for huge numbers.

    It takes off whole half turns, which adding 1.5 * 2^23 rounds to. Then a minimax fit is within float32's rounding.
    """
    code = (
        f"turns = x * {1 / math.pi} + {lead} + 12582912.0 - 12582912.0; taken = turns - {lead};"
        "odd = turns - 2 * (turns * 0.5 + 12582912.0 - 12582912.0);"
        "r = x - taken * 3.140625 - taken * 9.67502593994140625e-4 - taken * 1.509957990978376e-7; s = r * r;"
        "fit = -0.166666592 + s * (0.00833305644 + s * (-0.000198088391 + s * 2.60400442e-6));"
        "v = (1 - 2 * odd * odd) * (r + r * s * fit);"
        "tl.where(v > 1, 1.0, tl.where(v < -1, -1.0, v))"
    )
    return _elementary(name)._replace(triton=code, cuda="")


def _apart(method: str, **settings: float) -> Callable[[Any, Any], Any]:
    """Directly after a bias, cuDNN would take these for its classic fusion, and offer only its slowest engines."""
    return lambda pygraph, x: getattr(pygraph, method)(pygraph.identity(x), **settings)


def _hardsigmoid_in_cudnn(pygraph: Any, x: Any) -> Any:
    sixth, half = cudnn_constant(pygraph, x, 1 / 6), cudnn_constant(pygraph, x, 0.5)
    return pygraph.relu(pygraph.add(pygraph.mul(x, sixth), half), lower_clip=0.0, upper_clip=1.0)


def cudnn_constant(pygraph: Any, like: Any, number: float) -> Any:
    """A number, made by clipping a tensor from both sides. With scalar operands, several engines give wrong values."""
    return pygraph.relu(like, lower_clip=number, upper_clip=number)


def _erf(xp: Any, x: Any) -> Any:
    """The error function, which NumPy lacks, by a series of positive terms. Past 5 it is within 2e-12 of 1."""
    x = xp.minimum(xp.maximum(x, -5.0), 5.0)
    square, total = x * x, 1.0
    for n in range(80, 0, -1):
        total = 1.0 + total * square * (2 / (2 * n + 1))
    return 2 / math.sqrt(math.pi) * x * total * xp.exp(square * -1.0)


OPERATORS = {
    "+": _operator("+", "add", lambda xp, a, b: a + b),
    "-": _operator("-", "sub", lambda xp, a, b: a - b),
    "*": _operator("*", "mul", lambda xp, a, b: a * b, is_steep=True),
    "/": _operator("/", "div", lambda xp, a, b: a / b, is_steep=True)._replace(cuda="quick_quotient(a, b)"),
    "**": Function(
        parameters=("a", "b"),
        float64=lambda xp, a, b: xp.power(a, b),
        cuda="powf(a, b)",
        triton="size = tl.where(b == 0, 1.0, tl.exp2(b * tl.log2(tl.abs(a))));"
        "sign = tl.where(tl.floor(b) != b, float('nan'), 1 - 2 * (b - 2 * tl.floor(b / 2)));"
        "tl.where(a < 0, size * sign, size)",
        cudnn="pow",
        aten="pow",
        is_steep=True,
    ),
}

ACTIVATIONS = {
    "relu": Function(
        float64=lambda xp, x: xp.maximum(x, 0.0),
        cuda="at_least_zero(x)",
        triton="tl.maximum(x, 0.0, tl.PropagateNan.ALL)",
        cudnn="relu",
        aten="relu",
    ),
    "relu6": Function(
        "minimum(relu(x), 6)",
        cuda="x > 6 ? 6 : at_least_zero(x)",
        cudnn=_apart("relu", lower_clip=0.0, upper_clip=6.0),
        aten="hardtanh",
        aten_settings={"min_val": 0, "max_val": 6},
    ),
    "leaky_relu": Function(
        "relu(x) + slope * minimum(x, 0)",
        ("x", "slope"),
        triton="tl.where(x < 0, x * slope, x)",
        cudnn=lambda pygraph, x, slope: pygraph.relu(x, negative_slope=slope),
        aten="leaky_relu",
        is_steep=True,
    ),
    "gelu": Function(
        f"0.5 * x * (1 + erf(x * {0.5**0.5}))",
        # A minimax fit to log2 of the normal law's tail, within 2e-7. `kept` is NaN for -Inf, as in the definition.
        triton="a = tl.minimum(tl.abs(x), 12.0); kept = x * tl.where(x > 0, 1.0, 0.0);"
        "higher = -0.0530955278 + a * (0.0078875388 + a * (-0.000717747161 + a * 2.85097485e-05));"
        "kept - a * tl.exp2(-0.999999537 + a * (-1.1511296 + a * (-0.459006453 + a * higher)))",
        cudnn="gelu",
        aten="gelu",
    ),
    "gelu_tanh": Function(
        f"x * sigmoid({(8 / math.pi) ** 0.5} * x * (1 + 0.044715 * x * x))",
        cudnn="gelu_approx_tanh",
        aten="gelu",
        aten_settings={"approximate": "tanh"},
    ),
    "silu": Function("x * sigmoid(x)", cudnn="swish", aten="silu"),
    "sigmoid": Function(
        "0.5 * (1 + tanh(0.5 * x))",
        cuda="quick_inverse(1 + quick_exp(-x))",
        # tl.sigmoid takes twice the instructions, for the sake of subnormal numbers.
        triton=f"root = tl.rsqrt(1 + tl.exp2(x * {-math.log2(math.e)})); root * root",
        cudnn=_apart("sigmoid"),
        aten="sigmoid",
    ),
    "tanh": _elementary("tanh")._replace(
        triton="tl.where(tl.abs(x) < 0.02, x - x * x * x / 3, 2 * tl.sigmoid(2 * x) - 1)", cudnn=_apart("tanh")
    ),
    "hardswish": Function("x * hardsigmoid(x)", aten="hardswish"),
    "hardsigmoid": Function("relu6(x + 3) * (1 / 6)", cudnn=_hardsigmoid_in_cudnn, aten="hardsigmoid"),
    "elu": Function(
        "relu(x) + (exp(minimum(x, 0)) - 1)",
        cuda="x < 0 ? expm1f(x) : x",
        triton="tl.where(x < 0, tl.where(x > -0.01, x + x * x * (0.5 + x / 6), tl.exp(x) - 1), x)",
        cudnn=_apart("elu"),
        aten="elu",
    ),
    "mish": Function(
        "x * tanh(softplus(x))",
        cuda="grown = quick_exp(x); squared = grown * (grown + 2);"
        "x > 20 ? x : x * squared * quick_inverse(squared + 2)",
        triton="squared = tl.exp(x) * (tl.exp(x) + 2); tl.where(x > 20, x, x * squared / (squared + 2))",
        cudnn=lambda pygraph, x: pygraph.mul(x, pygraph.tanh(pygraph.softplus(x))),
        aten="mish",
    ),
}

FUNCTIONS = {
    **OPERATORS,
    **ACTIVATIONS,
    "abs": _elementary("abs", "fabsf(x)"),
    "cos": _wave("cos", 0.5),
    "erf": _elementary("erf")._replace(float64=_erf),
    "exp": _elementary("exp", "quick_exp(x)", is_steep=True),
    "log": _elementary("log", is_steep=True),
    "maximum": _extreme("maximum", ">"),
    "minimum": _extreme("minimum", "<"),
    "sin": _wave("sin", 0.0),
    "softplus": Function(
        "relu(x) + log(1 + exp(-abs(x)))",
        cuda="x > 20 ? x : log1pf(quick_exp(x))",
        triton="e = tl.exp(x); tl.where(x > 20, x, tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e)))",
        aten="softplus",
    ),
    "sqrt": _elementary("sqrt", is_steep=True),
    "where": Function(
        parameters=("x", "a", "b"),
        float64=lambda xp, x, a, b: xp.where(x <= 0, b, a),
        triton="tl.where(x <= 0, b, a)",
    ),
}
