"""Reads workload files, and reports all their faults at once."""

import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..arguments import suggestion
from ..errors import ArgumentError
from ..ops.graph import digest
from ..search.options import Options
from .document import MOST_GRAPHS, Fields, Unreadable, parse, read_text
from .expand import BUCKET_AXES, LENGTH_AXES, Axes, Item, canonical, expand, takes
from .schema import AXES_ONLY, convert

log = logging.getLogger("fe_tuner")

FORMAT = "1"
MOST_AXIS_VALUES = 10_000
_MOST_FAULTS_SHOWN = 100
_MOST_FAULTS_SOUGHT = 1_000
_TOP_KEYS = ("graphs", "defaults", "format", "$schema")


class _Section(NamedTuple):
    """A graph as written, or the defaults."""

    settings: dict[str, Any]
    sweep: Axes
    buckets: Axes


class _Defaults:
    """A document's defaults, with the part of their axes that each operation can take."""

    def __init__(self, section: _Section) -> None:
        self.settings, self._section = section.settings, section
        self._taken: dict[tuple[str, ...], list[Axes]] = {}

    def applied_to(self, section: _Section) -> _Section:
        """The graph's section with the default axes that it can take, and has not settled itself."""
        ops = _ops(section) or _ops(self._section)
        if ops not in self._taken:
            self._taken[ops] = [
                {axis: [v for v in values if all(takes(op, axis, v) for op in ops)] for axis, values in axes.items()}
                for axes in (self._section.sweep, self._section.buckets)
            ]
        settled = {*section.settings, *section.sweep, *section.buckets}
        if settled.intersection(LENGTH_AXES):  # seq_len stands for both of the others
            settled.update(LENGTH_AXES if "seq_len" in settled else ["seq_len"])
        sweep, buckets = (
            {axis: values for axis, values in axes.items() if values and axis not in settled}
            for axes in self._taken[ops]
        )
        return _Section(section.settings, {**sweep, **section.sweep}, {**buckets, **section.buckets})


def _ops(section: _Section) -> tuple[str, ...]:
    return tuple(section.sweep.get("op") or filter(None, [section.settings.get("op")]))


class _Written(NamedTuple):
    fields: Fields
    section: _Section | None  # None if it has a fault
    defaults: Mapping[str, Any]


def read_workloads(paths: Iterable[str | os.PathLike[str]], overrides: Mapping[str, Any] | None = None) -> list[Item]:
    """The graphs of all files. `overrides` are options that replace the files' own; None leaves one alone."""
    items: list[Item] = []
    messages: list[str] = []
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"path must be the path of a workload file, not {path!r}")
        reader = _Reader()
        items += reader.read(Path(os.path.expanduser(path)))
        faults = sorted(dict.fromkeys(reader.faults), key=lambda fault: fault[0])
        messages += [f"{path}{f':{line}' if line else ''}: {message}" for line, message in faults]
    if messages:
        more = [f"and {len(messages) - _MOST_FAULTS_SHOWN} more"] if len(messages) > _MOST_FAULTS_SHOWN else []
        raise ArgumentError("\n".join(messages[:_MOST_FAULTS_SHOWN] + more))
    return overridden(items, overrides or {})


def overridden(items: list[Item], overrides: Mapping[str, Any]) -> list[Item]:
    overrides = {name: value for name, value in overrides.items() if value is not None}
    given = Options().updated(**overrides)
    pointless = [given.pointless_for(item.graph) for item in items]
    for name, reason in pointless[0].items() if items else ():
        if all(name in names for names in pointless):
            log.warning("%s=%s has no effect on this workload: %s", name, overrides[name], reason)
    return [
        item._replace(options=item.options._replace(**{n: getattr(given, n) for n in overrides if n not in names}))
        for item, names in zip(items, pointless)
    ]


class _Reader:
    def __init__(self) -> None:
        self.faults: list[tuple[int, str]] = []
        self._items: dict[str, Item] = {}
        self._lines: dict[str, int] = {}  # where each name of an item or a family was given
        self._total = 0

    def read(self, path: Path) -> list[Item]:
        try:
            documents = parse(read_text(path), self.faults)
            _require_few(documents)
            for graph in [graph for document in documents for graph in self._document(document)]:
                self._expand(*graph)
        except Unreadable as error:
            self.faults.append((error.line, f"the file {error}"))
        if not self._items and not self.faults:
            self.faults.append((0, "the file has no graphs; list them under 'graphs:'"))
        return list(self._items.values())

    def _expand(self, fields: Fields, section: _Section | None, defaults: Mapping[str, Any]) -> None:
        items: list[Item] = []
        try:
            if section:
                items = list(expand(section.settings, defaults, section.sweep, section.buckets))
        except ArgumentError as error:
            self._fault(fields, re.split(r"\W", str(error))[0], str(error))  # messages start with the argument
        name = fields.get("name")
        if not name or not isinstance(name, str):
            for item in items:
                self._add_unnamed(item, fields.line)
            return
        names = [*(item.family for item in items if item.family), *(item.name for item in items)] or [name]
        if taken := next((name for name in names if name in self._lines), None):
            self._fault(fields, "name", f"the name {taken!r} is taken by the graph on line {self._lines[taken]}")
        self._lines |= dict.fromkeys(names, fields.line)
        self._items |= {item.name: item for item in items}

    def _add_unnamed(self, item: Item, line: int) -> None:
        """Add an item with a made-up name, which gets a suffix if an item with other options has it."""
        if self._items.get(item.name, item) != item:
            item = item._replace(name=f"{item.name}-{digest([item.graph.key, item.options])[:12]}")
        self._items[item.name] = item
        self._lines.setdefault(item.name, line)

    def _fault(self, fields: Fields, key: str, message: str, line: int = 0) -> None:
        if len(self.faults) >= _MOST_FAULTS_SOUGHT:
            raise Unreadable(0, f"has over {_MOST_FAULTS_SOUGHT:,} faults, and was not checked to its end")
        self.faults.append((line or fields.lines.get(key, fields.line), fields.owner + message))

    def _document(self, document: Any) -> list[_Written]:
        has_header = isinstance(document, Fields) and not _is_graph(document)
        defaults = _Defaults((self._header(document) if has_header else None) or _Section({}, {}, {}))
        graphs = _graphs(document)
        if not isinstance(graphs, list):
            line = document.lines["graphs"] if has_header else 1
            raise Unreadable(line, "must hold a list of graphs, each after a '-'")
        result = []
        for fields in graphs:
            if not isinstance(fields, Fields):
                line = getattr(fields, "line", getattr(graphs, "line", 1))
                self._fault(Fields(line), "", "each graph must be a mapping such as {name: stem, op: conv, ...}")
                continue
            if section := self._section(fields):
                section = defaults.applied_to(section)
                self._total += _count(section.sweep, section.buckets)
                _require_room(self._total, fields)
            result.append(_Written(fields, section, defaults.settings))
        return result

    def _header(self, document: Fields) -> _Section | None:
        if document.get("format", FORMAT) != FORMAT:
            raise Unreadable(
                document.lines["format"], f"is not of format {FORMAT}, the newest that this fe_tuner reads"
            )
        for key in [key for key in document if key not in _TOP_KEYS]:
            # Another key may only hold anchors. One that looks like a slip of ours must also be in use.
            anchors = document.anchors.get(key, [])
            if "graphs" in document and any(anchor.used for anchor in anchors):
                continue
            if (hint := suggestion(key, _TOP_KEYS)) or not anchors:
                self._fault(document, key, f"unknown key {key!r}{hint or '; a workload has defaults and graphs'}")
        defaults = document.get("defaults")
        if defaults is None:
            return None
        if "graphs" not in document and not self.faults:
            self._fault(document, "defaults", "this document has no graphs, and defaults do not pass a '---'")
        if not isinstance(defaults, Fields) or "name" in defaults:
            self._fault(document, "defaults", "defaults must be a mapping of a graph's keys, other than name")
            return None
        return self._section(defaults, whole=False)

    def _section(self, fields: Fields, whole: bool = True) -> _Section | None:
        before = len(self.faults)
        settings = self._values(
            fields, {key: value for key, value in fields.items() if key not in ("sweep", "buckets")}
        )
        for key in AXES_ONLY:
            if settings.pop(key, None) is not None:
                self._fault(fields, key, f"{key} is an axis; write it as sweep: {{{key}: [...]}}")
        sweep, buckets = self._axes(fields, "sweep"), self._axes(fields, "buckets")
        for axis in buckets:
            if axis not in BUCKET_AXES or axis in sweep:
                self._fault(fields, "buckets", f"buckets take {', '.join(BUCKET_AXES)} unless swept, and not {axis}")
        return _Section(settings, sweep, buckets) if len(self.faults) == before or not whole else None

    def _values(self, fields: Fields, values: dict[str, Any], under: str = "", line: int = 0) -> dict[str, Any]:
        converted, faults = convert(values)
        result = {}
        for key, value in converted.items():
            try:
                result[key] = canonical(key, value)
            except ArgumentError as error:
                faults[key] = str(error)
        for key, message in faults.items():
            self._fault(fields, key, f"in {under}, {message}" if under else message, line)
        return result

    def _axes(self, fields: Fields, under: str) -> Axes:
        axes = fields.get(under)
        if not axes:
            return {}
        if not isinstance(axes, Fields) or "name" in axes:
            self._fault(fields, under, f"{under} must map axes to lists, such as {{batch: [1, 8]}}")
            return {}
        _require_room(_count(axes), fields)
        result = {}
        for written, values in axes.items():
            axis, line = "pass" if written == "passes" else written, axes.lines[written]
            values = values if isinstance(values, list) else [values]
            if len(values) > MOST_AXIS_VALUES:
                raise Unreadable(line, f"has an axis over the limit of {MOST_AXIS_VALUES:,} values")
            if not values or axis in result:
                self._fault(
                    fields, under, f"in {under}, {axis} {'is given twice' if values else 'has no values'}", line
                )
            read = [self._values(fields, {axis: value}, under, line) for value in values]
            if distinct := {repr(value[axis]): value[axis] for value in read if value}:
                result[axis] = list(distinct.values())
        return result


def _is_graph(document: Fields) -> bool:
    return "op" in document and "graphs" not in document


def _graphs(document: Any) -> Any:
    if isinstance(document, Fields):
        document = [document] if _is_graph(document) else document.get("graphs")
    return [] if document is None else document


def _count(*groups: Any) -> int:
    """How many graphs a sweep and buckets stand for, whether they have been checked or not."""
    axes = (values for group in groups if isinstance(group, Mapping) for values in group.values())
    return math.prod(len(values) or 1 for values in axes if isinstance(values, list))


def _require_few(documents: list[Any]) -> None:
    """Counts the graphs as written, before the slow part. What default axes add is counted as they are read."""
    total = 0
    for graphs in map(_graphs, documents):
        for fields in graphs if isinstance(graphs, list) else []:
            if isinstance(fields, Fields):
                total += _count(fields.get("sweep"), fields.get("buckets"))
                _require_room(total, fields)


def _require_room(total: int, fields: Fields) -> None:
    if total > MOST_GRAPHS:
        raise Unreadable(fields.line, f"expands past the limit of {MOST_GRAPHS:,} graphs")
