"""Moves data between two views of the same numbers.

A form names some axes, and says how each dimension of two tensors is indexed by them. That one description gives
the copy in either direction: elements with no source become zero, and axes that the target lacks are summed.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ...ops.tensor import DTYPES, Tensor

Axes = Mapping[str, int]  # sizes, by name

_WIDEST_BYTES = 16


class Index(NamedTuple):
    """step * (the digits as one mixed-radix number) + the shifts' axes times their factors + offset.

    An axis in `shifts` must be a digit of an earlier dimension of the same tensor, or of none.
    """

    digits: tuple[str, ...] = ()
    step: int = 1
    offset: int = 0
    shifts: tuple[tuple[str, int], ...] = ()

    def count(self, axes: Axes) -> int:
        return math.prod(axes[digit] for digit in self.digits)

    def lowest_and_highest(self, axes: Axes) -> tuple[int, int]:
        reaches = [self.step * (self.count(axes) - 1), *(factor * (axes[axis] - 1) for axis, factor in self.shifts)]
        return self.offset + sum(min(0, r) for r in reaches), self.offset + sum(max(0, r) for r in reaches)

    def without_units(self, axes: Axes) -> "Index":
        digits = tuple(digit for digit in self.digits if axes[digit] > 1)
        return Index(digits, self.step if digits else 1, self.offset, tuple(s for s in self.shifts if axes[s[0]] > 1))


def index(*digits: str, step: int = 1, offset: int = 0, **shifts: int) -> Index:
    return Index(digits, step, offset, tuple(shifts.items()))


class Side(NamedTuple):
    """A packed tensor, and the index of each of its dimensions."""

    tensor: Tensor
    indices: tuple[Index, ...]

    @property
    def order(self) -> list[int]:
        """The dimensions that are longer than 1, from the outermost in memory to the innermost."""
        shape, strides = self.tensor.shape, self.tensor.strides
        return sorted((d for d in range(len(shape)) if shape[d] > 1), key=lambda d: -strides[d])

    def memory_order(self, axes: Axes) -> list[str] | None:
        """The axes from the outermost to the innermost, if the tensor is just a packed array of them."""
        indices = [item.without_units(axes) for item in self.indices]
        if any(item != Index(item.digits) or item.count(axes) != n for item, n in zip(indices, self.tensor.shape)):
            return None
        return [digit for dimension in self.order for digit in indices[dimension].digits]


def is_view(one: Side, other: Side, axes: Axes) -> bool:
    return one.memory_order(axes) is not None and one.memory_order(axes) == other.memory_order(axes)


class Linear(NamedTuple):
    """A constant, plus variables times their factors."""

    constant: int
    terms: tuple[tuple[str, int], ...] = ()


class Rest(NamedTuple):
    """(at - less) * sign, where `at` is a coordinate, or None for 0."""

    at: str | None
    less: Linear
    sign: int


class Digit(NamedTuple):
    """number // weight % base. The first digit needs no base."""

    number: str
    weight: int
    base: int | None


class Phase(NamedTuple):
    """(at - offset) % step + turn * step"""

    at: str | None
    offset: int
    step: int
    turn: str


class InRange(NamedTuple):
    """0 <= variable < size"""

    variable: str
    size: int


class Multiple(NamedTuple):
    """variable % step == 0"""

    variable: str
    step: int


Definition = Linear | Rest | Digit | Phase
Condition = InRange | Multiple


class Remap(NamedTuple):
    """For each element of the target, at `coordinates`: over all `sums`, add source[offset] where `conditions` hold.

    Where they hold, nothing that is divided is negative.
    """

    source: str
    target: str
    dtype: str
    width: int  # how many values move as one element
    coordinates: tuple[tuple[str, int], ...]  # outermost first
    sums: tuple[tuple[str, int], ...]
    definitions: tuple[tuple[str, Definition], ...]
    conditions: tuple[Condition, ...]
    offset: Linear
    source_elements: int
    source_fastest: int  # the position of the coordinate along which the source is contiguous
    run: int  # how many neighbours along that coordinate can be read as one

    @property
    def elements(self) -> int:
        return math.prod(size for _, size in self.coordinates)

    @property
    def element_bytes(self) -> int:
        return self.width * DTYPES[self.dtype].itemsize


def remap(source: Side, target: Side, axes: Axes) -> Remap:
    source, target = (Side(t, tuple(item.without_units(axes) for item in items)) for t, items in (source, target))
    used = [name for item in source.indices + target.indices for name in (*item.digits, *dict(item.shifts))]
    solved = {digit for item in target.indices for digit in item.digits}
    sums = {name: axes[name] for name in used if name not in solved}
    width = _common_run(source, target, target.order[-1], axes) if target.order and not sums else 1
    if width > 1:
        shared = target.indices[target.order[-1]].digits[-1]
        source, target = _widened(source, width), _widened(target, width)
        axes = {**axes, shared: axes[shared] // width}

    definitions: dict[str, Definition] = {}
    conditions: list[Condition] = []
    for dimension, (item, size) in enumerate(zip(target.indices, target.tensor.shape)):
        _solve(item, f"at{dimension}" if size > 1 else None, size, axes, sums, definitions, conditions)
    terms = []
    for dimension, (item, size, stride) in enumerate(zip(source.indices, source.tensor.shape, source.tensor.strides)):
        name, (lowest, highest) = f"from{dimension}", item.lowest_and_highest(axes)
        definitions[name] = _evaluate(item, axes)
        conditions += _range_checks(name, lowest, highest, size)
        if size > 1:
            terms.append((name, stride))

    order = target.order
    fastest = source.indices[source.order[-1]] if source.order else Index()
    names = {*fastest.digits[-1:], *dict(fastest.shifts)}
    positions = [position for position, d in enumerate(order) if names & set(target.indices[d].digits)]
    position = max(positions, default=len(order) - 1)
    return Remap(
        source.tensor.name,
        target.tensor.name,
        target.tensor.dtype,
        width,
        tuple((f"at{dimension}", target.tensor.shape[dimension]) for dimension in order),
        tuple(sums.items()),
        tuple(definitions.items()),
        tuple(conditions),
        Linear(0, tuple(terms)),
        source.tensor.span,
        position,
        _common_run(source, target, order[position], axes) if order and width == 1 and not sums else 1,
    )


def _range_checks(name: str, lowest: int, highest: int, size: int) -> list[InRange]:
    return [InRange(name, size)] if lowest < 0 or highest >= size else []


def _evaluate(item: Index, axes: Axes) -> Linear:
    terms, weight = [], item.step
    for digit in reversed(item.digits):
        terms.append((digit, weight))
        weight *= axes[digit]
    return Linear(item.offset, (*terms, *item.shifts))


def _solve(
    item: Index,
    at: str | None,
    size: int,
    axes: Axes,
    sums: dict[str, int],
    definitions: dict[str, Definition],
    conditions: list[Condition],
) -> None:
    """Add the definitions that give an index's digits from its value `at`, and the conditions for having any."""
    step, sign = abs(item.step), 1 if item.step > 0 else -1
    divides = step == 1
    if item.step > 1 and item.offset <= 0 and len(item.shifts) == 1:
        [(axis, factor)] = item.shifts
        if factor == 1 and axis in sums:  # only every step-th value of the axis can fit, so visit just those
            sums[f"{axis}_turn"] = -(-sums.pop(axis) // step)
            definitions[axis] = Phase(at, item.offset, step, f"{axis}_turn")
            conditions.append(InRange(axis, axes[axis]))
            divides = True
    rest = f"rest{len(definitions)}"
    definitions[rest] = Rest(at, _evaluate(item._replace(digits=()), axes), sign)
    lowest, highest = item._replace(digits=()).lowest_and_highest(axes)
    least, most = sorted((sign * -highest, sign * (size - 1 - lowest)))
    weight = step * item.count(axes)
    conditions += _range_checks(rest, least, most, weight)
    if not divides:
        conditions.append(Multiple(rest, step))
    for position, digit in enumerate(item.digits):
        weight //= axes[digit]
        definitions[digit] = Digit(rest, weight, axes[digit] if position else None)


def _common_run(source: Side, target: Side, dimension: int, axes: Axes) -> int:
    """How many neighbours along a dimension of the target are always aligned neighbours in the source too."""
    if not source.order:
        return 1
    ends = [(side.indices[d], side.tensor.shape[d]) for side, d in ((source, source.order[-1]), (target, dimension))]
    shared = {item.digits[-1] if item.digits and item.step == 1 else None for item, _ in ends}
    shifting = {axis for item in source.indices + target.indices for axis, _ in item.shifts}
    if len(shared) > 1 or (axis := shared.pop()) is None or axis in shifting:
        return 1
    numbers = [n for item, size in ends for n in (size, item.offset, *dict(item.shifts).values())]
    return math.gcd(_WIDEST_BYTES // source.tensor.itemsize, axes[axis], *numbers)


def _widened(side: Side, width: int) -> Side:
    last, (tensor, indices) = side.order[-1], side
    item = indices[last]
    item = item._replace(offset=item.offset // width, shifts=tuple((a, factor // width) for a, factor in item.shifts))
    shape = tuple(size // width if d == last else size for d, size in enumerate(tensor.shape))
    strides = tuple(stride if d == last else stride // width for d, stride in enumerate(tensor.strides))
    return Side(tensor._replace(shape=shape, strides=strides), (*indices[:last], item, *indices[last + 1 :]))
