"""One decision that a source made for a program, such as a form or a kernel's tiling, with its parameters."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Choice(NamedTuple):
    kind: str  # stored recipes find it by this name, so it must never change
    parameters: tuple[tuple[str, int], ...]  # they may follow the graph's sizes
    words: str  # for people

    @classmethod
    def of(cls, kind: str, template: str, /, **parameters: int) -> "Choice":
        return cls(kind, tuple(sorted(parameters.items())), template.format(**parameters))

    def distance(self, other: "Choice") -> float:
        """How far apart their parameters are. It is infinite between two kinds."""
        ours, theirs = dict(self.parameters), dict(other.parameters)
        if self.kind != other.kind:
            return math.inf
        return sum(abs(math.log((1 + ours[name]) / (1 + theirs[name]))) for name in ours if name in theirs)


def in_words(choices: Iterable[Choice]) -> str:
    return ", ".join(choice.words for choice in choices)


def choices_from_json(data: Sequence[Any]) -> tuple[Choice, ...]:
    return tuple(Choice(kind, tuple(map(tuple, parameters)), words) for kind, parameters, words in data)
