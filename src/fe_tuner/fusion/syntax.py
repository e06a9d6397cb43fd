"""Reads an expression from text. Python's parser gives the tree, and nothing is ever evaluated."""

import ast
import functools
import math
import operator
import reprlib
import warnings
from collections.abc import Sequence
from typing import Any

from ..arguments import suggestion
from ..errors import ArgumentError
from .expression import Call, Term, substituted
from .functions import FUNCTIONS, OPERATORS

DEFAULT_SLOPE = 0.01  # of leaky_relu
MOST_CALLS = 100
OTHER_NAMES = {"leakyrelu": "leaky_relu", "swish": "silu", "min": "minimum", "max": "maximum"}

_MOST_CHARACTERS = 10_000
_LARGEST_FLOAT32 = 3.4028234e38
_SYMBOLS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_OF_NUMBERS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow}
_WHAT_IS_ALLOWED = "it may have only numbers, names, + - * / ** and calls of functions"


def parse(source: str, names: Sequence[str]) -> tuple[Term, ...]:
    """The expression's term or, if it is a tuple, each of them. The errors' messages read on from its name."""
    if len(source) > _MOST_CHARACTERS:
        raise ArgumentError(f"is over the limit of {_MOST_CHARACTERS:,} characters")
    if "#" in source:  # the rest would be dropped in silence
        raise ArgumentError(f"has a '#'; {_WHAT_IS_ALLOWED}")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(" ".join(source.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", None) or "it is nested too deeply"
        raise ArgumentError(f"is no expression ({cause}): {reprlib.repr(source)}") from None
    steps = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    if sum(not isinstance(node, ast.Name | ast.Tuple) and not _is_number(node) for node in steps) > MOST_CALLS:
        raise ArgumentError(f"is over the limit of {MOST_CALLS} operations")
    return tuple(_term(node, names) for node in (tree.elts if isinstance(tree, ast.Tuple) else [tree]))


def _is_number(node: Any) -> bool:
    node = node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) else node
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _term(node: ast.expr, names: Sequence[str]) -> Term:
    match node:
        case ast.Constant(value=int() | float() as value) if _is_number(node):
            return number(value)
        case ast.Name(id=name) if name in names:
            return name
        case ast.Name(id=name) if name in FUNCTIONS:
            raise ArgumentError(f"names the function {name} without calling it; write {name}({names[0]})")
        case ast.Name(id=name):
            raise ArgumentError(f"has the unknown name {name!r}; it knows {', '.join(names)}. Add others to operands")
        case ast.UnaryOp(op=ast.UAdd() | ast.USub() as sign, operand=operand):
            return call("*", -1.0, _term(operand, names)) if isinstance(sign, ast.USub) else _term(operand, names)
        case ast.BinOp(left=left, op=symbol, right=right) if type(symbol) in _SYMBOLS:
            return call(_SYMBOLS[type(symbol)], _term(left, names), _term(right, names))
        case ast.BinOp(op=ast.BitXor()):
            raise ArgumentError("has '^'; a power is written '**'")
        case ast.Call(func=ast.Name(id=name), args=given, keywords=[]):
            return _function_call(OTHER_NAMES.get(name, name), [_term(each, names) for each in given])
        case ast.Call(func=ast.Name(id=name)):
            raise ArgumentError(f"gives {name} an argument by name; give them in order")
        case ast.Call(func=ast.Attribute(attr=name)) if name in FUNCTIONS:
            raise ArgumentError(f"has a '.' before {name}; write {name}({names[0]})")
    raise ArgumentError(f"cannot have {reprlib.repr(ast.unparse(node))}; {_WHAT_IS_ALLOWED}")


def _function_call(name: str, arguments: list[Term]) -> Term:
    if name not in FUNCTIONS:
        known = sorted(FUNCTIONS.keys() - OPERATORS.keys())
        raise ArgumentError(
            f"has the unknown function {name!r}{suggestion(name, known) or '; it knows ' + ', '.join(known)}"
        )
    parameters = FUNCTIONS[name].parameters
    if parameters[len(arguments) :] == ("slope",):
        arguments.append(DEFAULT_SLOPE)
    if len(arguments) != len(parameters):
        raise ArgumentError(f"gives {len(arguments)} arguments to {name}({', '.join(parameters)})")
    return call(name, *arguments)


def number(value: complex) -> float:
    if isinstance(value, complex) or not abs(value) <= _LARGEST_FLOAT32:
        raise ArgumentError("has a number that is not a finite float32")
    return float(value) + 0.0  # which makes 0 of -0


def call(function: str, *arguments: Term) -> Term:
    """The call, or its value if it is arithmetic on numbers."""
    first, last = arguments[0], arguments[-1]
    if function in OPERATORS and isinstance(first, float) and isinstance(last, float):
        try:
            return number(_OF_NUMBERS[function](first, last))
        except ArithmeticError:
            return number(math.inf)
    if function == "**" and last == 0:
        raise ArgumentError("has a power of 0, which would hide a NaN; write 1")
    return Call(function, arguments)


@functools.cache
def definition(function: str) -> Term:
    row = FUNCTIONS[function]
    return parse(row.definition, row.parameters)[0]


def contracted(term: Term) -> Term:
    """The term with a function in the place of each product that is its definition, as `y * sigmoid(y)` is silu's."""
    if not isinstance(term, Call):
        return term
    whole = Call(term.function, tuple(map(contracted, term.arguments)))
    for x, gate in (whole.arguments, whole.arguments[::-1]) if whole.function == "*" else ():
        for name, row in FUNCTIONS.items():
            if row.definition and substituted(definition(name), {"x": x}) == Call("*", (x, gate)):
                return Call(name, (x,))
    return whole
