"""One stored search, and its file format (see docs/cache.md)."""

import base64
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import CacheError
from ..hardware import Gpu, Platform, Software
from ..ops.graph import digest
from ..program import Program, Recipe
from ..search.bench import Built, Trial
from ..search.options import Effort, Restrictions
from ..search.search import Result
from .migrate import from_format_1

FORMAT = 2
LARGEST_ENTRY_BYTES = 64 * 2**20
_PLAIN_FIELDS = ("time_us", "default_time_us", "first_guess", "error", "withdrawn")  # of a Result
_FAULTS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class NewerFormat(CacheError):
    """Written by a later version of fe_tuner. It is not damaged, and must be left alone."""


class Comparison(NamedTuple):
    """The plan's GPU time beside that of a framework's own way, taken in turns."""

    peer: str
    plan_us: float
    peer_us: float


class Entry(NamedTuple):
    name: str  # a label for people, and no part of the identity
    problem: dict[str, Any]
    platform: Platform
    restrictions: Restrictions
    result: Result
    created: float
    comparisons: tuple[Comparison, ...] = ()
    other_names: tuple[str, ...] = ()  # of equal graphs in the batch that made it

    @property
    def key(self) -> str:
        return digest(self.problem)

    def outdates(self, other: "Entry") -> bool:
        """Whether this is a copy of the other one, with comparisons added."""
        return set(other.comparisons) < set(self.comparisons) and other._replace(comparisons=self.comparisons) == self

    def to_json(self) -> dict[str, Any]:
        result = self.result
        return {
            "kind": self.platform.kind,
            "name": self.name,
            "created": self.created,
            "problem": self.problem,
            "gpu": self.platform.gpu._asdict(),
            "software": self.platform.software._asdict(),
            "restrictions": self.restrictions._asdict(),
            "effort": result.effort._asdict(),
            "program": result.program.to_json(),
            "recipe": result.recipe._asdict(),
            "sources": result.sources,
            "needs": result.built.needs._asdict(),
            "check": result.built.check,
            **{name: getattr(result, name) for name in _PLAIN_FIELDS},
            "caveats": result.caveats,
            "other_names": self.other_names,
            "trials": [trial._asdict() for trial in result.trials],
            "comparisons": [comparison._asdict() for comparison in self.comparisons],
        }

    def encode(self) -> bytes:
        blobs = [base64.b64encode(blob).decode() for blob in self.result.built.blobs]
        body = json.dumps(self.to_json() | {"blobs": blobs}, allow_nan=False).encode() + b"\n"
        header = {"format": FORMAT, "sha256": hashlib.sha256(body).hexdigest()}
        return json.dumps(header).encode() + b"\n" + body


class _StoredTrials(Sequence[Trial]):
    """Trials that are parsed when first read. They are most of an entry, and a plan runs without them."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    @cached_property
    def _trials(self) -> tuple[Trial, ...]:
        stored = json.loads(self._text)
        return tuple(Trial(**{name: trial[name] for name in Trial._fields if name in trial}) for trial in stored)

    def __getitem__(self, index: Any) -> Any:
        return self._trials[index]

    def __len__(self) -> int:
        return len(self._trials)

    def __eq__(self, other: object) -> bool:
        return self._trials == other


def _parse(body: bytes) -> dict[str, Any]:
    """The entry's fields, with the trials left unparsed."""
    # A quote inside a string is escaped, so these keys can only be the entry's own.
    head, first, rest = body.rpartition(b', "trials": [')
    trials, second, tail = rest.partition(b'], "comparisons": ')
    if first and second:
        return json.loads(head + second[1:] + tail) | {"trials": _StoredTrials(b"[%b]" % trials)}
    data = json.loads(body)
    return data | {"trials": _StoredTrials(json.dumps(data["trials"]).encode())}


def decode(data: bytes) -> Entry:
    header_line, _, body = data.partition(b"\n")
    try:
        header = json.loads(header_line)
        if header["format"] > FORMAT:
            raise NewerFormat(f"has format {header['format']}, and this fe_tuner reads format {FORMAT}; upgrade it")
        if header["format"] not in (1, FORMAT) or header["sha256"] != hashlib.sha256(body).hexdigest():
            raise CacheError("is damaged: its checksum does not match")
    except _FAULTS as error:
        raise CacheError(f"is damaged: {type(error).__name__}: {error}") from None
    try:
        fields = _parse(body)
        if fields["kind"] not in ("plan", "replay"):
            raise NewerFormat(f"is of kind {fields['kind']!r}, which this fe_tuner does not know; upgrade it")
        return _from_json(from_format_1(fields) if header["format"] == 1 else fields)
    except _FAULTS as error:  # it is as its writer left it, so the writer knew more
        raise NewerFormat(f"holds something that this fe_tuner does not know ({error}); upgrade it") from None


def _from_json(data: dict[str, Any]) -> Entry:
    program, blobs = Program.from_json(data["program"]), tuple(map(base64.b64decode, data["blobs"]))
    result = Result(
        program=program,
        recipe=Recipe.from_json(data["recipe"]),
        built=Built(blobs, Restrictions(**data["needs"]), data["check"], bool(program.mending), bool(program.fence)),
        **{name: data[name] for name in (*_PLAIN_FIELDS, "trials", "sources")},
        effort=Effort(**data["effort"]),
        caveats=tuple(data["caveats"]),
    )
    platform = Platform(Gpu(**data["gpu"]), Software(**data["software"]), data["kind"])
    restrictions = Restrictions(**data["restrictions"])
    lists = (tuple(Comparison(**each) for each in data["comparisons"]), tuple(data["other_names"]))
    return Entry(data["name"], data["problem"], platform, restrictions, result, data["created"], *lists)
