"""What follows a product or a norm: an expression for each output, and the operands that they read.

A prologue is the same thing with one output, whose core is a product's input.
"""

import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .expression import Call, Term, parts, substituted, text
from .functions import ACTIVATIONS
from .syntax import DEFAULT_SLOPE

Kind = Literal["scalar", "channel", "sample", "element"]

CORE = "y"  # the name of the product, or of the norm's result
MOST_OPERANDS, MOST_OUTPUTS = 8, 4


class Operand(NamedTuple):
    """A tensor with one value in all, or one for each channel, each channel of each sample, or each element."""

    name: str
    kind: Kind
    is_float32: bool = False  # although the result is narrower

    @property
    def words(self) -> str:
        """Its kind, as a builder takes it."""
        return "float32 " * self.is_float32 + self.kind


class ShortForm(NamedTuple):
    """The builders' arguments for the commonest epilogues."""

    bias: bool = False
    residual: bool = False
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    residual_last: bool = False
    channel_scale: bool = False
    sample_bias: bool = False
    bias_dtype: str | None = None  # "float32", if the result is narrower


class Epilogue(NamedTuple):
    outputs: tuple[Term, ...] = (CORE,)
    operands: tuple[Operand, ...] = ()  # in the order in which a plan takes them
    short_form: ShortForm | None = ShortForm()  # None if there is none for it

    @property
    def is_empty(self) -> bool:
        return self.outputs == (CORE,)

    @property
    def text(self) -> str:
        return ", ".join(map(text, self.outputs))

    @property
    def arguments(self) -> dict[str, Any]:
        """A builder's arguments for it, without those that are at their defaults."""
        if short := self.short_form:
            return {name: value for name, value in short._asdict().items() if value != short._field_defaults[name]}
        kinds = {each.name: each.words for each in self.operands}
        return {"epilogue": self.text} | ({"operands": kinds} if kinds else {})

    def count(self, kind: Kind) -> int:
        return sum(operand.kind == kind for operand in self.operands)

    @property
    def is_linear(self) -> bool:
        """Whether it only adds to the product and scales it, so that an Inf never becomes a number."""
        return all(map(_is_linear, self.outputs))

    @property
    def may_drop_nan(self) -> bool:
        """Whether the core passes through a `where`."""
        calls = (part for output in self.outputs for part in parts(output) if isinstance(part, Call))
        return any(call.function == "where" and CORE in parts(call) for call in calls)

    def renamed(self, names: list[str]) -> "Epilogue":
        """The same epilogue with other names for its operands."""
        new = {operand.name: name for operand, name in zip(self.operands, names, strict=True)}
        operands = tuple(operand._replace(name=new[operand.name]) for operand in self.operands)
        return self._replace(outputs=tuple(substituted(term, new) for term in self.outputs), operands=operands)

    @property
    def anonymous(self) -> "Epilogue":
        """With the names that keys and stored plans use."""
        if self.short_form:
            return expanded(self.short_form)
        return self.renamed([f"a{place + 1}" for place in range(len(self.operands))])


def _is_linear(term: Term) -> bool:
    if not isinstance(term, Call) or CORE not in parts(term):
        return True
    divides_by_it = term.function == "/" and CORE in parts(term.arguments[1])
    return term.function in ("+", "-", "*", "/") and not divides_by_it and all(map(_is_linear, term.arguments))


@functools.lru_cache(maxsize=1024)
def expanded(short: ShortForm) -> Epilogue:
    """The epilogue that a short form stands for."""
    term: Term = Call("*", (CORE, "channel_scale")) if short.channel_scale else CORE
    # cuDNN's precompiled fusions match only with the residual before the bias.
    for name in ("bias", "sample_bias") if short.residual_last else ("residual", "bias", "sample_bias"):
        term = Call("+", (term, name)) if getattr(short, name) else term
    if short.activation:
        term = Call(short.activation, (term, short.negative_slope)[: len(ACTIVATIONS[short.activation].parameters)])
    operands = (
        Operand("bias", "channel", bool(short.bias_dtype)),
        Operand("residual", "element"),
        Operand("channel_scale", "channel", True),
        Operand("sample_bias", "sample"),
    )
    output = Call("+", (term, "residual")) if short.residual_last else term
    return Epilogue((output,), tuple(operand for operand in operands if getattr(short, operand.name)), short)


def as_short_form(output: Term, operands: tuple[Operand, ...]) -> Epilogue | None:
    """The same epilogue with its operands as a short form takes them, if one can say it. Sums may be in any order."""
    named, settings, names = {operand.name: operand for operand in operands}, dict[str, Any](), dict[str, str]()

    def is_operand(term: Term, kind: Kind) -> bool:
        return term in named and named[term].kind == kind

    def take(role: str, name: Any) -> bool:
        is_new = role not in names and name not in names.values()
        names[role] = name
        return is_new

    inner, *last = sorted(_addends(output), key=lambda term: is_operand(term, "element"))
    if isinstance(inner, Call) and inner.function in ACTIVATIONS:
        output, *slope = inner.arguments
        if not all(isinstance(each, float) and 0 <= each <= 1 for each in slope):
            return None
        if not all(is_operand(term, "element") and take("residual", term) for term in last):
            return None
        settings = {"activation": inner.function, "residual_last": bool(last)} | dict(zip(["negative_slope"], slope))
    roles = {"channel": "bias", "element": "residual", "sample": "sample_bias"}
    for term in _addends(output):
        if isinstance(term, Call) and term.function == "*" and CORE in term.arguments:
            scale = term.arguments[term.arguments[0] == CORE]
            fits = is_operand(scale, "channel") and take("channel_scale", scale) and take(CORE, CORE)
        elif isinstance(term, str) and term in named:
            fits = named[term].kind in roles and take(roles[named[term].kind], term)
        else:
            fits = term == CORE and take(CORE, CORE)
        if not fits:
            return None
    if "sample_bias" in names and named[names["sample_bias"]].is_float32:
        return None
    if "bias" in names and named[names["bias"]].is_float32:
        settings["bias_dtype"] = "float32"
    settings |= dict.fromkeys(names.keys() - {CORE}, True)
    short = expanded(ShortForm(**settings))
    return short.renamed([names[operand.name] for operand in short.operands])


def _addends(term: Term) -> Iterator[Term]:
    if isinstance(term, Call) and term.function == "+":
        for argument in term.arguments:
            yield from _addends(argument)
    else:
        yield term
