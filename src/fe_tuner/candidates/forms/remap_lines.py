"""A remap's indices as quotients and sums, which a kernel can work through without knowing what they mean.

A kernel has variables: the row and the column of the target, the number of a sum's term, and then each quotient in
turn. A remainder is a sum of those. So where two dimensions stay neighbours, the quotient between them cancels out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .remap import Digit, InRange, Linear, Phase, Remap, Rest

ROW, COLUMN, TERM = range(3)
_ONE = -1  # the variable whose factor is a line's constant

Line = dict[int, int]  # a factor for each variable


class Lines(NamedTuple):
    quotients: dict[int, tuple[Line, int]]  # by variable, in order: what is divided, and by what
    bounds: list[tuple[Line, int]]  # a term exists where each line is from 0 up to, but not at, its bound
    offset: Line


def constant_and_terms(line: Line) -> tuple[int, Line]:
    return line.get(_ONE, 0), {variable: factor for variable, factor in line.items() if variable != _ONE}


def _sum(*parts: tuple[Line, int]) -> Line:
    total: Line = {}
    for line, times in parts:
        for variable, factor in line.items():
            total[variable] = total.get(variable, 0) + factor * times
    return {variable: factor for variable, factor in total.items() if factor}


class _Variables:
    def __init__(self) -> None:
        self.named: dict[str | None, Line] = {None: {}}
        self.quotients: list[tuple[Line, int]] = []

    def quotient(self, line: Line, divisor: int) -> Line:
        if divisor == 1:
            return line
        if (line, divisor) not in self.quotients:
            self.quotients.append((line, divisor))
        return {TERM + 1 + self.quotients.index((line, divisor)): 1}

    def digit(self, line: Line, weight: int, base: int | None) -> Line:
        higher = [(self.quotient(line, weight * base), -base)] if base else []
        return _sum((self.quotient(line, weight), 1), *higher)

    def take_apart(self, variable: int, digits: Sequence[tuple[str, int]]) -> None:
        for place, (name, size) in enumerate(digits):
            weight = math.prod(size for _, size in digits[place + 1 :])
            self.named[name] = self.digit({variable: 1}, weight, size if place else None)

    def linear(self, item: Linear) -> Line:
        return _sum(({_ONE: 1}, item.constant), *((self.named[name], factor) for name, factor in item.terms))


def lines_of(step: Remap, split: int) -> Lines:
    """The columns are the target's coordinates from `split` on. Each of the three first variables must be in range."""
    variables = _Variables()
    named = variables.named
    for variable, digits in ((ROW, step.coordinates[:split]), (COLUMN, step.coordinates[split:]), (TERM, step.sums)):
        variables.take_apart(variable, digits)
    for name, item in step.definitions:
        match item:
            case Linear():
                named[name] = variables.linear(item)
            case Rest(at, less, sign):
                named[name] = _sum((named[at], sign), (variables.linear(less), -sign))
            case Digit(number, weight, base):
                named[name] = variables.digit(named[number], weight, base)
            case Phase(at, offset, period, turn):
                phase = variables.digit(_sum((named[at], 1), ({_ONE: 1}, -offset)), 1, period)
                named[name] = _sum((phase, 1), (named[turn], period))
    bounds = [
        (named[item.variable], item.size)
        if isinstance(item, InRange)
        else (variables.digit(named[item.variable], 1, item.step), 1)
        for item in step.conditions
    ]
    place = variables.linear(step.offset)
    needed, quotients = set(place).union(*(line for line, _ in bounds)), {}
    for variable, (line, divisor) in reversed(list(enumerate(variables.quotients, TERM + 1))):
        if variable in needed:
            quotients[variable] = line, divisor
            needed |= set(line)
    return Lines(dict(reversed(quotients.items())), bounds, place)
