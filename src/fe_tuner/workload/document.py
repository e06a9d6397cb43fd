"""Turns a workload file into lists, mappings and text, remembering line numbers.

Every scalar stays text. YAML would read `1e-3` as a word and `no` as false, so the schema converts them instead.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

LARGEST_FILE_BYTES = 8 * 2**20
MOST_GRAPHS = 100_000  # in one file, after sweeps and buckets
DEEPEST_NESTING = 32
MOST_ALIASED_VALUES = 1_000_000  # what all of a file's aliases stand for
MOST_KEYS = 1_000  # in one mapping
LONGEST_VALUE = 1_000  # characters; an alias or a sweep would multiply a long one

_LOADER, _FIRST_SHAPES = getattr(yaml, "CSafeLoader", yaml.SafeLoader), frozenset("xqXQ")
_TOO_DEEP = f"is nested over the limit of {DEEPEST_NESTING} levels"
# How JSON writes a character past U+FFFF. It is the one part of JSON that YAML's parser refuses.
_SURROGATES = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
# How a line starts, and what is then the likely cause of a syntax error.
_SLIPS = {
    "```": "has a Markdown fence; remove the lines of ```",
    "/[/*]": "has a comment that starts with a slash; start it with # instead",
}


class Unreadable(Exception):
    """The file cannot be read any further."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Anchor:
    value: Any
    size: int  # in values, with its own aliases expanded
    height: int  # in levels of nesting, likewise
    used: bool = False


class Fields(dict[str, Any]):
    """A mapping with lower-case keys that knows where each key stands."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int] = {}
        self.anchors: dict[str, list[Anchor]] = {}  # those that each key's value defines

    @property
    def owner(self) -> str:
        """The start of a message about these keys."""
        name = self.get("name")
        return f"graph {name[:200]!r}: " if isinstance(name, str) else ""


class Items(list[Any]):
    line = 0


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Unreadable(0, f"cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(data) > LARGEST_FILE_BYTES:
        raise Unreadable(0, f"is over the limit of {LARGEST_FILE_BYTES >> 20} MiB; split it into several files")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(line, f"is not valid {encoding.removesuffix('-sig')} text; save it as UTF-8") from None
    # No-break spaces come with text pasted from web pages, and byte-order marks with joined files.
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").replace("\ufeff", "").rstrip("\x1a")


def parse(text: str, faults: list[tuple[int, str]]) -> list[Any]:
    """The file's documents. Repeated keys are added to `faults`."""
    lines = [line.rstrip(" \t") for line in text.split("\n")]  # YAML refuses a tab even on an empty line
    text = _SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), "\n".join(lines))
    try:
        # Building so many graphs takes seconds. Each has one x or q, which the parser alone counts far sooner.
        keys = (event for event in yaml.parse(text, _LOADER) if getattr(event, "value", None) in _FIRST_SHAPES)
        if text.count(":") > MOST_GRAPHS and next(itertools.islice(keys, MOST_GRAPHS, None), None):
            raise Unreadable(0, f"is over the limit of {MOST_GRAPHS:,} graphs; split it into several files")
        return _Builder(yaml.parse(text, _LOADER), faults).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        if "maximum nesting depth" in str(error.problem):  # the parser looks ahead, and may meet its own limit first
            raise Unreadable(line, _TOO_DEEP) from None
        # Tabs may indent JSON, where the fault is then something else.
        if 0 < line <= len(lines) and re.match(r"[ -]*\t", lines[line - 1]) and not re.match(r"\s*[\[{]", text):
            raise Unreadable(line, "is indented with a tab; YAML needs spaces") from None
        before = "\n".join(lines[:line])  # YAML may notice many lines late
        for start, message in _SLIPS.items():
            if slip := re.search(f"^[ \t]*{start}", before, re.MULTILINE):
                raise Unreadable(before.count("\n", 0, slip.start()) + 1, message) from None
        opened = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise Unreadable(line, f"is not valid YAML: {error.problem}{opened}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        if control := re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f]", text):
            line = text.count("\n", 0, control.start()) + 1
            raise Unreadable(line, f"is not plain text: remove the control character {control[0]!r}") from None
        raise Unreadable(0, f"is not a text file of YAML: {' '.join(str(error).split())}") from None


class _Builder:
    def __init__(self, events: Iterator[Any], faults: list[tuple[int, str]]) -> None:
        self._events, self._faults = events, faults
        self._anchors: dict[str, Anchor] = {}
        self._defined: list[Anchor] = []
        self._values = self._aliased_values = 0
        self._deepest = 0  # the level that the current node reaches
        self._cut_scalar = False

    def documents(self) -> list[Any]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._node(next(self._events), 0) for _ in starts]

    def _node(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line, depth)
        before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._reach(depth, line)
        self._values += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, line)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = Items()
            value.line = line
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._node(item, depth + 1))
        else:
            value = self._mapping(line, depth)
        if event.anchor:
            self._anchors[event.anchor] = Anchor(value, self._values - before, self._deepest - depth)
            self._defined.append(self._anchors[event.anchor])
        self._reach(deepest_before, line)
        return value

    def _reach(self, depth: int, line: int) -> None:
        if depth > DEEPEST_NESTING:
            raise Unreadable(line, _TOO_DEEP)
        if depth > self._deepest:
            self._deepest = depth

    def _alias(self, name: str, line: int, depth: int) -> Any:
        anchor = self._anchors.get(name)
        if anchor is None:
            raise Unreadable(line, f"uses the alias *{name[:200]} before its anchor is complete")
        anchor.used = True
        self._reach(depth + anchor.height, line)
        self._values += anchor.size
        self._aliased_values += anchor.size
        if self._aliased_values > MOST_ALIASED_VALUES:
            raise Unreadable(line, f"has aliases that expand past the limit of {MOST_ALIASED_VALUES:,} values")
        return anchor.value

    def _scalar(self, event: Any, line: int) -> str | None:
        text = event.value
        if len(text) > LONGEST_VALUE:
            raise Unreadable(line, f"has a value over the limit of {LONGEST_VALUE:,} characters")
        if event.style:  # quoted
            return text
        # Inside braces or brackets, YAML cuts "(32, 3, 224, 224)" at its commas.
        opened = text.count("(") - text.count(")") if text.startswith("(") else 0
        while opened > 0:
            piece = next(self._events)
            if not isinstance(piece, yaml.ScalarEvent) or len(text) + len(piece.value) > LONGEST_VALUE:
                raise Unreadable(line, "has a '(' that is never closed")
            text += f",{piece.value}" if piece.value else ""
            opened += piece.value.count("(") - piece.value.count(")")
            self._cut_scalar = True
        return None if text.lower() in ("", "~", "null", "none") else text

    def _mapping(self, line: int, depth: int) -> Fields:
        fields = Fields(line)
        merged: list[Any] = []
        repeats: list[tuple[int, str]] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if self._cut_scalar:  # the last piece was read as a key, and this is its empty value
                self._cut_scalar = False
                if isinstance(event, yaml.ScalarEvent) and not event.value:
                    continue
            key_line, key, defined = event.start_mark.line + 1, self._node(event, depth + 1), len(self._defined)
            if not isinstance(key, str):
                raise Unreadable(key_line, "has a key that is not a word")
            key, value = key.strip().lower().replace("-", "_"), self._node(next(self._events), depth + 1)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                continue
            if key in fields:
                repeats.append((key_line, f"{key!r} is given twice, first on line {fields.lines[key]}; remove one"))
            fields[key], fields.lines[key] = value, key_line
            if len(self._defined) > defined:
                fields.anchors[key] = self._defined[defined:]
            _require_few_keys(len(fields) + len(repeats), line)
        for source in merged:
            if not isinstance(source, Fields):
                raise Unreadable(line, "merges something that is not a mapping with <<")
            for key in [key for key in source if key not in fields]:
                fields[key], fields.lines[key] = source[key], source.lines[key]
            _require_few_keys(len(fields), line)
        self._faults += [(line, fields.owner + message) for line, message in repeats]
        return fields


def _require_few_keys(count: int, line: int) -> None:
    if count > MOST_KEYS:
        raise Unreadable(line, f"has a mapping over the limit of {MOST_KEYS:,} keys")
