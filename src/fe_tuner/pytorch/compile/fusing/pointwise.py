"""Reads a node as a function of the table in `fusion/functions.py`."""

from collections.abc import Callable
from typing import Any

from torch import fx

from ....fusion.expression import Term
from ....fusion.functions import FUNCTIONS, OPERATORS
from ....fusion.syntax import call
from ..nodes import aten

# Inductor's table would take these apart before a fusion could see them.
KEPT_WHOLE = {getattr(aten, row.aten).default for name, row in FUNCTIONS.items() if row.aten and name not in OPERATORS}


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
}


def as_term(node: fx.Node, term_of: Callable[[Any], Term]) -> Term | None:
    """What the node computes from its arguments' terms, or None if the table cannot say it."""
    if getattr(node.target, "namespace", None) != "aten":
        return None
    operator, schema = node.target.overloadpacket.__name__, node.target._schema.arguments
    defaults = {each.name: each.default_value for each in schema}
    given = defaults | dict(zip(defaults, node.args)) | node.kwargs
    for name, row in FUNCTIONS.items():
        own, settings = list(given)[: len(row.parameters)], list(given)[len(row.parameters) :]
        if row.aten == operator and all(
            given[each] == row.aten_settings.get(each, defaults[each]) for each in settings
        ):
            return call(name, *(term_of(given[each]) for each in own))
    return _SPELLINGS[operator](*map(term_of, given.values())) if operator in _SPELLINGS else None
