"""Computes an expression on any target, from the functions that the target has and the definitions of the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .expression import Term, fold
from .functions import FUNCTIONS
from .syntax import definition

# Takes a function's name and its arguments, among which numbers are floats. Returns None if the target lacks it.
Target = Callable[[str, list[Any]], Any]

_MOST_FACTORS = 8


def evaluate(terms: Sequence[Term], values: Mapping[str, Any], target: Target) -> list[Any]:
    """The value of each term, given that of each name."""

    def leaf(term: str | float) -> Any:
        return values[term] if isinstance(term, str) else term

    return fold(terms, leaf, lambda call, arguments: applied(call.function, arguments, target))


def applied(function: str, arguments: list[Any], target: Target) -> Any:
    first, last = arguments[0], arguments[-1]
    if function == "**" and isinstance(last, float) and last.is_integer() and 0 < abs(last) <= _MOST_FACTORS:
        return _whole_power(first, int(last), target)
    if (result := target(function, arguments)) is not None:
        return result
    return evaluate([definition(function)], dict(zip(FUNCTIONS[function].parameters, arguments)), target)[0]


def _whole_power(base: Any, exponent: int, target: Target) -> Any:
    """By multiplying, which is quicker and more exact than `pow`."""
    if exponent < 0:
        return target("/", [1.0, _whole_power(base, -exponent, target)])
    return base if exponent == 1 else target("*", [_whole_power(base, exponent - 1, target), base])
