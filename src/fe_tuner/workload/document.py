"""Turns a workload file into lists, mappings and text, remembering line numbers.

Every scalar stays text. YAML would read `1e-3` as a word and `no` as false, so the schema converts them instead.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

LARGEST_FILE_BYTES = 8 * 2**20
DEEPEST_NESTING = 32
MOST_VALUES = 5_000_000  # with every alias expanded

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Unreadable(Exception):
    """The file cannot be read any further."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Fields(dict[str, Any]):
    """A mapping with lower-case keys that knows where each key stands."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int] = {}
        self.anchored: set[str] = set()  # keys whose values define anchors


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
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(b"\0", 0, 2), "utf-8-sig")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), unmarked)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(line, f"is not valid {encoding.removesuffix('-sig')} text; save it as UTF-8") from None
    # No-break spaces come with text pasted from web pages, and byte-order marks with joined files.
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").replace("\ufeff", "").rstrip("\x1a")


def parse(text: str, faults: list[tuple[int, str]]) -> list[Any]:
    """The file's documents. Repeated keys are added to `faults`."""
    text = re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE) if "\t\n" in text or "\t \n" in text else text
    try:
        return _Builder(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), faults).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        if re.match(r"[ -]*\t", [*text.split("\n"), ""][line - 1]):
            raise Unreadable(line, "is indented with a tab; YAML needs spaces") from None
        opened = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise Unreadable(line, f"is not valid YAML: {error.problem}{opened}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise Unreadable(0, f"is not a text file of YAML: {' '.join(str(error).split())}") from None


class _Builder:
    def __init__(self, events: Iterator[Any], faults: list[tuple[int, str]]) -> None:
        self._events, self._faults = events, faults
        self._anchors: dict[str, tuple[Any, int]] = {}  # each value, and how many values it expands to
        self._values = 0
        self._anchors_defined = 0
        self._cut_scalar = False

    def documents(self) -> list[Any]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._node(next(self._events), 0) for _ in starts]

    def _node(self, event: Any, depth: int) -> Any:
        line, before = event.start_mark.line + 1, self._values
        if depth > DEEPEST_NESTING:
            raise Unreadable(line, f"is nested over the limit of {DEEPEST_NESTING} levels")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Unreadable(line, f"uses the alias *{event.anchor} before its anchor is complete")
            value, size = self._anchors[event.anchor]
            self._values += size
            if self._values > MOST_VALUES:
                raise Unreadable(line, f"has aliases that expand past the limit of {MOST_VALUES:,} values")
            return value
        self._values += 1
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
            self._anchors[event.anchor] = (value, self._values - before)
            self._anchors_defined += 1
        return value

    def _scalar(self, event: Any, line: int) -> str | None:
        text = event.value
        if event.style:  # quoted
            return text
        # Inside braces or brackets, YAML cuts "(32, 3, 224, 224)" at its commas.
        opened = text.count("(") - text.count(")") if text.startswith("(") else 0
        while opened > 0:
            if not isinstance(piece := next(self._events), yaml.ScalarEvent) or len(text) > 1000:
                raise Unreadable(line, "has a '(' that is never closed")
            text += f",{piece.value}" if piece.value else ""
            opened += piece.value.count("(") - piece.value.count(")")
            self._cut_scalar = True
        return None if text.lower() in ("", "~", "null", "none") else text

    def _mapping(self, line: int, depth: int) -> Fields:
        fields = Fields(line)
        merged: list[Any] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if self._cut_scalar:  # the last piece was read as a key, and this is its empty value
                self._cut_scalar = False
                if isinstance(event, yaml.ScalarEvent) and not event.value:
                    continue
            key_line, key, anchors = event.start_mark.line + 1, self._node(event, depth + 1), self._anchors_defined
            if not isinstance(key, str):
                raise Unreadable(key_line, "has a key that is not a word")
            key, value = key.strip().lower().replace("-", "_"), self._node(next(self._events), depth + 1)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                continue
            if key in fields:
                self._faults.append(
                    (key_line, f"{key!r} is given twice, first on line {fields.lines[key]}; remove one")
                )
            fields[key], fields.lines[key] = value, key_line
            if self._anchors_defined > anchors:
                fields.anchored.add(key)
        for source in merged:
            if not isinstance(source, Fields):
                raise Unreadable(line, "merges something that is not a mapping with <<")
            for key in [key for key in source if key not in fields]:
                fields[key], fields.lines[key] = source[key], source.lines[key]
        return fields
