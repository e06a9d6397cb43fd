"""Reads workload files, and reports all their faults at once."""

import logging
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..arguments import suggestion
from ..errors import ArgumentError
from .document import Fields, Unreadable, parse, read_text
from .expand import BUCKET_AXES, Axes, Item, canonical, expand, takes
from .schema import AXES_ONLY, convert

log = logging.getLogger("fe_tuner")

FORMAT = "1"
MOST_GRAPHS = 100_000  # in one file, after sweeps and buckets
_MOST_FAULTS_SHOWN = 100
_TOP_KEYS = ("graphs", "defaults", "format", "$schema")


class _Section(NamedTuple):
    """A graph as written, or the defaults."""

    settings: dict[str, Any]
    sweep: Axes
    buckets: Axes


_NO_DEFAULTS = _Section({}, {}, {})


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
        more = [f"and {len(messages) - _MOST_FAULTS_SHOWN} more"] * (len(messages) > _MOST_FAULTS_SHOWN)
        raise ArgumentError("\n".join(messages[:_MOST_FAULTS_SHOWN] + more))
    return overridden(items, overrides or {})


def overridden(items: list[Item], overrides: Mapping[str, Any]) -> list[Item]:
    overrides = {name: value for name, value in overrides.items() if value is not None}
    general = {name: value for name, value in overrides.items() if name != "tf32"}
    if overrides.get("tf32") is False and items and not any(item.graph.can_use_tf32 for item in items):
        log.warning("tf32=False has no effect: the workload has no float32 graph")
    return [
        item._replace(options=item.options.updated(**(overrides if item.graph.can_use_tf32 else general)))
        for item in items
    ]


class _Reader:
    def __init__(self) -> None:
        self.faults: list[tuple[int, str]] = []

    def read(self, path: Path) -> list[Item]:
        try:
            documents = parse(read_text(path), self.faults)
            graphs = [graph for document in documents for graph in self._document(document)]
            self._require_few(graphs)
        except Unreadable as error:
            self.faults.append((error.line, f"the file {error}"))
            return []
        items: list[Item] = []
        lines: dict[str, int] = {}
        for fields, section, defaults in graphs:
            try:
                expanded = list(expand(section.settings, defaults, section.sweep, section.buckets))
            except ArgumentError as error:
                self._fault(fields, str(error).split(maxsplit=1)[0].split("[")[0], str(error))
                continue
            names = [*dict.fromkeys(item.family for item in expanded if item.family), *(item.name for item in expanded)]
            if "name" in section.settings and (taken := next((name for name in names if name in lines), None)):
                self._fault(fields, "name", f"the name {taken!r} is taken by the graph on line {lines[taken]}")
            items += [item for item in expanded if item.name not in lines]
            lines |= dict.fromkeys(names, fields.line)
        if not items and not self.faults:
            self.faults.append((0, "the file has no graphs; list them under 'graphs:'"))
        return items

    def _require_few(self, graphs: list[tuple[Fields, _Section, Any]]) -> None:
        total = 0
        for fields, section, _ in graphs:
            total += math.prod(map(len, [*section.sweep.values(), *section.buckets.values()]))
            if total > MOST_GRAPHS:
                raise Unreadable(fields.line, f"expands past the limit of {MOST_GRAPHS:,} graphs")

    def _fault(self, fields: Fields, key: str, message: str) -> None:
        name = fields.get("name")
        owner = f"graph {name[:200]!r}: " if isinstance(name, str) else ""
        self.faults.append((fields.lines.get(key, fields.line), owner + message))

    def _document(self, document: Any) -> list[tuple[Fields, _Section, dict[str, Any]]]:
        defaults, graphs = _NO_DEFAULTS, document
        if isinstance(document, Fields):
            if "op" in document and "graphs" not in document:
                graphs = [document]
            else:
                defaults, graphs = self._header(document), document.get("graphs")
        if graphs is not None and not isinstance(graphs, list):
            raise Unreadable(getattr(document, "line", 1), "must hold a list of graphs, each after a '-'")
        result = []
        for fields in graphs or []:
            if not isinstance(fields, Fields):
                line = getattr(fields, "line", getattr(graphs, "line", 1))
                self.faults.append((line, "each graph must be a mapping such as {name: stem, op: conv, ...}"))
            elif section := self._section(fields):
                result.append((fields, self._with_default_axes(section, defaults), defaults.settings))
        return result

    def _header(self, document: Fields) -> _Section:
        if document.get("format", FORMAT) != FORMAT:
            raise Unreadable(
                document.lines["format"], f"is not of format {FORMAT}, the newest that this fe_tuner reads"
            )
        for key in document:
            # Another key may only hold anchors. One that looks like a slip of ours is not let through.
            hint = suggestion(key, _TOP_KEYS) if key not in _TOP_KEYS else ""
            if key not in _TOP_KEYS and (key not in document.anchored or hint):
                self._fault(document, key, f"unknown key {key!r}{hint or '; a workload has defaults and graphs'}")
        defaults = document.get("defaults")
        if defaults is None:
            return _NO_DEFAULTS
        if "graphs" not in document and not self.faults:
            self._fault(document, "defaults", "this document has no graphs, and defaults do not pass a '---'")
        if not isinstance(defaults, Fields) or "name" in defaults:
            self._fault(document, "defaults", "defaults must be a mapping of a graph's keys, other than name")
            return _NO_DEFAULTS
        return self._section(defaults, whole=False) or _NO_DEFAULTS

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

    def _values(self, fields: Fields, values: dict[str, Any], under: str = "") -> dict[str, Any]:
        converted, faults = convert(values)
        result = {}
        for key, value in converted.items():
            try:
                result[key] = canonical(key, value)
            except ArgumentError as error:
                faults[key] = str(error)
        for key, message in faults.items():
            self._fault(fields, under or key, f"in {under}, {message}" if under else message)
        return result

    def _axes(self, fields: Fields, under: str) -> Axes:
        axes = fields.get(under) or {}
        if not isinstance(axes, dict) or "name" in axes:
            self._fault(fields, under, f"{under} must map axes to lists, such as {{batch: [1, 8]}}")
            return {}
        if math.prod(len(values) for values in axes.values() if isinstance(values, list)) > MOST_GRAPHS:
            raise Unreadable(fields.lines[under], f"expands past the limit of {MOST_GRAPHS:,} graphs")
        result = {}
        for written, values in axes.items():
            axis = "pass" if written == "passes" else written
            if values == []:
                self._fault(fields, under, f"in {under}, {axis} has no values")
            read = [self._values(fields, {axis: v}, under) for v in (values if isinstance(values, list) else [values])]
            if distinct := {repr(value[axis]): value[axis] for value in read if value}:
                result[axis] = list(distinct.values())
        return result

    def _with_default_axes(self, section: _Section, defaults: _Section) -> _Section:
        """A default axis applies as far as the graph can take it, and has not settled that key itself."""
        op = section.settings.get("op") or defaults.settings.get("op") or next(iter(section.sweep.get("op", [])), None)
        settled = {*section.settings, *section.sweep, *section.buckets}

        def inherited(axes: Axes) -> dict[str, list[Any]]:
            taken = {axis: [v for v in values if op and takes(op, axis, v)] for axis, values in axes.items()}
            return {axis: values for axis, values in taken.items() if values and axis not in settled}

        sweep, buckets = inherited(defaults.sweep), inherited(defaults.buckets)
        return _Section(section.settings, {**sweep, **section.sweep}, {**buckets, **section.buckets})
