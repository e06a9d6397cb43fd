"""The plans of a workload, by name and by bucket."""

from __future__ import annotations

import bisect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import arguments
from ..cache.choose import Miss
from ..errors import ArgumentError, CacheMiss
from .plan import Plan
from .request import Request, stored_plans

if TYPE_CHECKING:
    from ..workload.expand import Item

log = logging.getLogger("fe_tuner")

_NAMED_IN_THE_LOG = 5
_ACTIONS = {
    "heuristic": "Using the first guess that passes the check for",
    "nearest": "Trying the plans of the nearest tuned sizes for",
    "tune": "Tuning",
}


class UnknownName(ArgumentError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Buckets:
    """The buckets of one graph."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.first = items[0]
        self.edges = {axis: sorted({dict(item.bucket)[axis] for item in items}) for axis, _ in self.first.bucket}

    def fit(self, sizes: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
        """The smallest bucket that holds the request. Past the last, buckets go on by doubling."""
        if sizes.keys() != self.edges.keys():
            raise ArgumentError(
                f"{self.first.family!r} is selected by {', '.join(self.edges)}, not by {', '.join(sizes) or 'nothing'}"
            )
        bucket = []
        for axis, edges in self.edges.items():
            size = arguments.integer(axis, sizes[axis], 0)
            edge = edges[min(bisect.bisect_left(edges, size), len(edges) - 1)]
            while edge < size:
                edge *= 2
            bucket.append((axis, edge))
        return tuple(bucket)


class Plans(Mapping[str, Plan]):
    """A workload's plans by name, as `preload` returns them.

    Each graph that was asked for counts in one of `hits`, `misses` and `stale`. `missing` gives the reason for
    each of the last two kinds, by name.
    """

    def __init__(
        self, label: str, items: Sequence[Item], request_for: Callable[[Item], Request], misses_file: Path | None
    ) -> None:
        self._request_for, self._misses_file = request_for, misses_file
        self._outcomes: dict[str, Miss | None] = {}
        self._lock = threading.Lock()
        self._plans = self._load(label, items)
        members: dict[str, list[Item]] = {}
        for item in items:
            if item.family:
                members.setdefault(item.family, []).append(item)
        self._families = {name: Buckets(buckets) for name, buckets in members.items()}
        self._buckets = {(item.family, item.bucket): self._plans[item.name] for item in items if item.family}

    @property
    def hits(self) -> int:
        return list(self._outcomes.values()).count(None)

    @property
    def stale(self) -> int:
        return sum(miss.stale for miss in list(self._outcomes.values()) if miss)

    @property
    def misses(self) -> int:
        return len(self.missing) - self.stale

    @property
    def missing(self) -> dict[str, str]:
        return {name: miss.reason for name, miss in list(self._outcomes.items()) if miss}

    def _load(self, label: str, items: Sequence[Item]) -> dict[str, Plan]:
        requests = {(item.graph, item.options): self._request_for(item) for item in reversed(items)}  # equal ones once
        found = dict(zip(requests, stored_plans(list(requests.values()))))
        outcomes = {item.name: found[item.graph, item.options] for item in items}
        missed = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Miss)}
        self._outcomes |= {name: missed.get(name) for name in outcomes}
        if missed and self._misses_file:
            from ..workload.misses import record_misses

            unserved = [requests[key] for key, outcome in found.items() if isinstance(outcome, Miss)]
            record_misses(self._misses_file, [(request.graph, request.options) for request in reversed(unserved)])
        _report(label, len(items), missed, next(iter(requests.values())).on_miss)
        plans = {key: plan if isinstance(plan, Plan) else requests[key].fallback() for key, plan in found.items()}
        return {item.name: plans[item.graph, item.options] for item in items}

    def select(self, name: str, /, **sizes: int) -> Plan:
        """The plan of the smallest bucket that fits, as in `select("decode", batch=5, kv_len=900)`."""
        family = self._families.get(name)
        if family is None:
            plan = self[name]
            if sizes:
                raise ArgumentError(f"{name!r} has no buckets, so it cannot be selected by {', '.join(sizes)}")
            return plan
        bucket = family.fit(sizes)
        return self._buckets.get((name, bucket)) or self._past_the_last(family, bucket)

    def _past_the_last(self, family: Buckets, bucket: tuple[tuple[str, int], ...]) -> Plan:
        item = family.first.resized(dict(bucket))
        with self._lock:
            if (item.family, bucket) not in self._buckets:
                label = f"a request past the last bucket of {item.family}"
                self._buckets[item.family, bucket] = self._load(label, [item])[item.name]
            return self._buckets[item.family, bucket]

    def __getitem__(self, name: str) -> Plan:
        try:
            return self._plans[name]
        except KeyError:
            hint = "; it has buckets, so use select()" if name in self._families else ""
            hint = hint or arguments.suggestion(str(name), self._plans)
            raise UnknownName(f"the workload has no graph {name!r}{hint}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._plans

    def __iter__(self) -> Iterator[str]:
        return iter(self._plans)

    def __len__(self) -> int:
        return len(self._plans)

    def __repr__(self) -> str:
        return f"Plans({self.hits} hits, {self.misses} misses, {self.stale} stale)"


def _report(label: str, total: int, missed: Mapping[str, Miss], on_miss: str) -> None:
    stale = sum(miss.stale for miss in missed.values())
    summary = f"{label}: {total - len(missed)} hits, {len(missed) - stale} misses, {stale} stale"
    reasons = [f"{name}: {miss.reason}" for name, miss in missed.items()]
    if not missed:
        log.info("%s", summary)
    elif on_miss == "error":
        raise CacheMiss("\n  ".join([summary, *reasons]))
    else:
        action = _ACTIONS[on_miss]
        more = [f"and {len(reasons) - _NAMED_IN_THE_LOG} more"] if len(reasons) > _NAMED_IN_THE_LOG else []
        log.warning("%s. %s %s", summary, action, " | ".join(reasons[:_NAMED_IN_THE_LOG] + more))
