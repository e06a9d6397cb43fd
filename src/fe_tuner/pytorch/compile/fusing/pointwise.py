"""Reads a node as a function of the table in `fusion/functions.py`."""

import math
from collections.abc import Callable
from typing import Any

from torch import fx

from ....fusion.expression import Call, Term, substituted
from ....fusion.functions import ACTIVATIONS, FUNCTIONS, OPERATORS
from ....fusion.syntax import call, parse
from ..nodes import aten

# Inductor's table would take these apart before a fusion could see them.
KEPT_WHOLE = {getattr(aten, row.aten).default for name, row in FUNCTIONS.items() if row.aten and name not in OPERATORS}
KEPT_WHOLE |= {aten._prelu_kernel.default}
ACTIVATION_OPERATORS = {getattr(aten, row.aten).default for row in ACTIVATIONS.values()}


def _times(alpha: Term, term: Term) -> Term:
    return term if alpha == 1 else call("*", alpha, term)


# Operators that are other spellings of the table's. They take all of their schema's arguments.
_SPELLINGS: dict[str, Callable[..., Term]] = {
    "add": lambda a, b, alpha: call("+", a, _times(alpha, b)),
    "sub": lambda a, b, alpha: call("-", a, _times(alpha, b)),
    "rsub": lambda a, b, alpha: call("-", b, _times(alpha, a)),
    "neg": lambda x: call("*", -1.0, x),
    "reciprocal": lambda x: call("/", 1.0, x),
    "rsqrt": lambda x: call("/", 1.0, call("sqrt", x)),
    "clamp_min": lambda x, least: call("maximum", x, least),
    "clamp_max": lambda x, most: call("minimum", x, most),
    "hardtanh": lambda x, least, most: call("minimum", call("maximum", x, least), most),
    "_prelu_kernel": lambda x, slope: call("leaky_relu", x, slope),
}


# Gradients of activations, from the gradient `g` of their result, and their input or result `x`.
_DERIVATIVES = {
    "threshold_backward": ("g x threshold", "where(x - threshold, g, 0)"),
    "leaky_relu_backward": ("g x slope", "g * where(x, 1, slope)"),
    "hardtanh_backward": ("g x least most", "where(x - least, where(most - x, g, 0), 0)"),
    "hardsigmoid_backward": ("g x", "where(x + 3, where(3 - x, g * (1 / 6), 0), 0)"),
    "hardswish_backward": ("g x", "where(x + 3, g * where(3 - x, x * (1 / 3) + 0.5, 1), 0)"),
    "sigmoid_backward": ("g x", "g * (x * (1 - x))"),
    "tanh_backward": ("g x", "g * (1 - x * x)"),
    "silu_backward": ("g x", "g * (sigmoid(x) * (1 + x * (1 - sigmoid(x))))"),
    "mish_backward": ("g x", "g * (tanh(softplus(x)) + x * sigmoid(x) * (1 - tanh(softplus(x)) ** 2))"),
    "gelu_backward": (
        "g x",
        f"g * (0.5 + 0.5 * erf(x * {0.5**0.5}) + x * exp(x * x * -0.5) * {(2 * math.pi) ** -0.5})",
    ),
}
DERIVATIVES = {getattr(aten, name).default for name in _DERIVATIVES}


def _derivative(operator: str, given: dict[str, Any], term_of: Callable[[Any], Term]) -> Term | None:
    if given.get("approximate", "none") != "none":
        return None
    names, source = _DERIVATIVES[operator]
    arguments = {name: term_of(each) for name, each in zip(names.split(), given.values())}
    source = source.replace(" - threshold", "") if arguments.get("threshold") == 0 else source
    if "where(x, " in source and isinstance(x := arguments["x"], Call) and _keeps_the_sign(x):
        arguments["x"] = x.arguments[0]
    return substituted(parse(source, list(arguments))[0], arguments)


def _keeps_the_sign(call: Call) -> bool:
    """Whether it is positive just where its argument is."""
    slope = call.arguments[-1]
    return call.function == "relu" or (call.function == "leaky_relu" and isinstance(slope, float) and slope >= 0)


def as_term(node: fx.Node, term_of: Callable[[Any], Term]) -> Term | None:
    """What the node computes from its arguments' terms, or None if the table cannot say it."""
    if getattr(node.target, "namespace", None) != "aten":
        return None
    operator, schema = node.target.overloadpacket.__name__, node.target._schema.arguments
    defaults = {each.name: each.default_value for each in schema}
    given = defaults | dict(zip(defaults, node.args)) | node.kwargs
    if node.target in DERIVATIVES:
        return _derivative(operator, given, term_of)
    for name, row in FUNCTIONS.items():
        own, settings = list(given)[: len(row.parameters)], list(given)[len(row.parameters) :]
        if row.aten == operator and all(
            given[each] == row.aten_settings.get(each, defaults[each]) for each in settings
        ):
            return call(name, *(term_of(given[each]) for each in own))
    return _SPELLINGS[operator](*map(term_of, given.values())) if operator in _SPELLINGS else None
