"""Reads the keys of one graph, or of a document's defaults, into settings and axes."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import ArgumentError
from .document import MOST_GRAPHS, Fields, Unreadable
from .expand import BUCKET_AXES, Axes, canonical
from .schema import AXES_ONLY, convert

MOST_AXIS_VALUES = 10_000
_GROUPS = ("sweep", "buckets")

Fault = tuple[int, str]  # a line and a message


class Section(NamedTuple):
    settings: dict[str, Any]
    sweep: Axes
    buckets: Axes
    ranked_ops: tuple[str, ...] = ()  # those written with a number of dimensions, such as conv3d

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(self.sweep.get("op") or filter(None, [self.settings.get("op")]))


def fault_at(fields: Fields, key: str, message: str, line: int = 0) -> Fault:
    return line or fields.lines.get(key, fields.line), fields.owner + message


def count(*groups: Any) -> int:
    """How many graphs a sweep and buckets stand for, whether they have been checked or not."""
    axes = (values for group in groups if isinstance(group, Mapping) for values in group.values())
    return math.prod(len(values) or 1 for values in axes if isinstance(values, list))


def require_room(total: int, fields: Fields) -> None:
    if total > MOST_GRAPHS:
        raise Unreadable(fields.line, f"expands past the limit of {MOST_GRAPHS:,} graphs")


def read_section(fields: Fields) -> tuple[Section, list[Fault]]:
    """The keys that are right, and a fault for each of the others."""
    settings, wrong = _values({key: value for key, value in fields.items() if key not in _GROUPS})
    faults = [fault_at(fields, key, message) for key, message in wrong.items()]
    for key in AXES_ONLY:
        if settings.pop(key, None) is not None:
            faults.append(fault_at(fields, key, f"{key} is an axis; write it as sweep: {{{key}: [...]}}"))
    sweep, buckets = _axes(fields, "sweep", faults), _axes(fields, "buckets", faults)
    for axis in buckets:
        if axis not in BUCKET_AXES or axis in sweep:
            message = f"buckets take {', '.join(BUCKET_AXES)} unless swept, and not {axis}"
            faults.append(fault_at(fields, "buckets", message))
    written = _listed(fields["sweep"]["op"] if "op" in sweep else fields.get("op"))
    ranked = tuple(op.strip().lower() for op in written if isinstance(op, str) and re.search(r"\d[dD]", op))
    return Section(settings, sweep, buckets, ranked), faults


def _values(written: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    converted, wrong = convert(written)
    values = {}
    for key, value in converted.items():
        try:
            values[key] = canonical(key, value)
        except ArgumentError as error:
            wrong[key] = str(error)
    return values, wrong


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _axes(fields: Fields, under: str, faults: list[Fault]) -> Axes:
    axes = fields.get(under)
    if not axes:
        if axes is None and under in fields and (axis := _axis_after(fields, under)):
            message = f"{under} is empty, and {axis} after it may be its axis; indent that, or remove {under}"
            faults.append(fault_at(fields, under, message))
        return {}
    if not isinstance(axes, Fields) or "name" in axes:
        faults.append(fault_at(fields, under, f"{under} must map axes to lists, such as {{batch: [1, 8]}}"))
        return {}
    require_room(count(axes), fields)
    result = {}
    for key, written in axes.items():
        axis, line, values = "pass" if key == "passes" else key, axes.lines[key], _listed(written)
        if len(values) > MOST_AXIS_VALUES:
            raise Unreadable(line, f"has an axis over the limit of {MOST_AXIS_VALUES:,} values")
        read = [_values({axis: value}) for value in values]
        messages = [message for _, wrong in read for message in wrong.values()]
        if not values or axis in result:
            messages = [f"{axis} {'is given twice' if values else 'has no values'}", *messages]
        elif isinstance(written, str) and _may_be_several(axis, written):
            items = ", ".join(_pieces(written))
            messages = [f"write {axis}: [{items}] for a graph with each, or [[{items}]] for one with them all"]
            if not read[0][0]:
                messages = [f"write the values of {axis} in brackets: [{items}]"]
        faults += [fault_at(fields, under, f"in {under}, {message}", line) for message in messages]
        if distinct := {repr(value[axis]): value[axis] for value, _ in read if value}:
            result[axis] = list(distinct.values())
    return result


def _axis_after(fields: Fields, under: str) -> str | None:
    """A later key that would be a sound axis of several values, had it been indented."""
    later = list(fields)[list(fields).index(under) + 1 :]
    return next((key for key in later if key != "name" and _may_be_several(key, fields[key])), None)


def _pieces(text: str) -> list[str]:
    return re.split(r"[,\s]+", text.strip("()[], "))


def _may_be_several(key: str, written: Any) -> bool:
    """Whether each item of a value is a sound value of the key too, as in stride: 1, 2."""
    items = _pieces(written) if isinstance(written, str) and key not in ("prologue", "epilogue") else _listed(written)
    return len(items) > 1 and all(_values({key: item})[0] for item in items)
