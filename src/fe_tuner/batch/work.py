"""The pieces of work in a batch, and what becomes of them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..cache.entry import Entry
from ..errors import ArgumentError
from ..hardware import Platform
from ..ops import Graph
from ..plans.tuning import Tuned
from ..search.options import Options
from ..workload.expand import Item

_MOST_NAMES = 1000  # in one entry


class Row(NamedTuple):
    item: Item
    platform: Platform
    entry: Entry | None
    fresh: bool
    seconds: float
    failure: str | None


class Job(NamedTuple):
    """One search, which serves all the items that ask for the same."""

    graph: Graph
    options: Options
    items: list[Item]

    @property
    def name(self) -> str:
        return self.items[0].name

    @property
    def other_names(self) -> tuple[str, ...]:
        return tuple(item.name for item in self.items[1:_MOST_NAMES])

    def rows(self, platform: Platform, outcome: Tuned | str, seconds: float) -> list[Row]:
        """A row for each item. `outcome` is the reason, if the search failed."""
        if isinstance(outcome, str):
            first = Row(self.items[0], platform, None, True, seconds, outcome)
        else:
            failure = None if outcome.stored else "the plan could not be stored"
            first = Row(self.items[0], platform, outcome.entry, outcome.fresh, seconds, failure)
        return [first, *(first._replace(item=item, fresh=False, seconds=0.0) for item in self.items[1:])]


def jobs_for(items: Iterable[Item]) -> list[Job]:
    requests: dict[tuple[Graph, Options], list[Item]] = {}
    for item in items:
        requests.setdefault((item.graph.anonymous, item.options.applied_to(item.graph)), []).append(item)
    return [Job(*request, equal) for request, equal in requests.items()]


def shard_of(items: Iterable[Item], shard: str) -> list[Item]:
    """The items of shard i/n. They are dealt by key, so a graph keeps its shard when the file changes.

    n/n is 0/n, so that a job array may count from 0 or from 1.
    """
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not 0 <= index <= count or not count:
        raise ArgumentError(f"--shard must be i/n, with i from 1 to n or from 0 to n - 1, not {shard!r}")
    return [item for item in items if int(item.graph.key, 16) % count == index % count]
