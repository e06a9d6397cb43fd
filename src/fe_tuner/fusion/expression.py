"""An expression's terms, and the walk over them that every emitter shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "**": 4}
_SIGN, _ATOM = 3, 5


class Call(NamedTuple):
    """A function of the table, or an operator, and its arguments."""

    function: str
    arguments: tuple["Term", ...]


Term: TypeAlias = Call | str | float  # a call, a name or a number


def fold(terms: Sequence[Term], leaf: Callable[[str | float], T], call: Callable[[Call, list[T]], T]) -> list[T]:
    """The value of each term, where `call` also gets its arguments' values. Equal parts are computed once."""
    known: dict[Term, T] = {}

    def value(term: Term) -> T:
        if term not in known:
            known[term] = call(term, list(map(value, term.arguments))) if isinstance(term, Call) else leaf(term)
        return known[term]

    return list(map(value, terms))


def parts(term: Term) -> Iterator[Term]:
    """The term and all that is in it, as often as it is written."""
    yield term
    for argument in term.arguments if isinstance(term, Call) else ():
        yield from parts(argument)


def substituted(term: Term, names: Mapping[str, Term]) -> Term:
    if isinstance(term, Call):
        return Call(term.function, tuple(substituted(argument, names) for argument in term.arguments))
    return names.get(term, term) if isinstance(term, str) else term


def text(term: Term, least_precedence: int = 0) -> str:
    """The term in Python's syntax. Keys hold this text, so it must never change."""
    if isinstance(term, str):
        return term
    if isinstance(term, float):
        precedence, words = _SIGN if term < 0 else _ATOM, repr(term).removesuffix(".0")
    elif term.function in _PRECEDENCE:
        precedence, (left, right), is_power = _PRECEDENCE[term.function], term.arguments, term.function == "**"
        words = f"{text(left, precedence + is_power)} {term.function} {text(right, precedence + (not is_power))}"
    else:
        precedence, words = _ATOM, f"{term.function}({', '.join(map(text, term.arguments))})"
    return f"({words})" if precedence < least_precedence else words
