"""Which of a problem's entries answers a request, and why none does."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import ArgumentError
from ..ops import BUILDERS, Computation, Graph
from ..search.options import Options, Restrictions
from .entry import Entry, Platform
from .store import Store


class Miss(NamedTuple):
    reason: str
    stale: bool = False  # an entry would serve, but for its software


def _preference(entry: Entry) -> tuple[object, ...]:
    return entry.restrictions.looseness, entry.result.effort.thoroughness, entry.created, len(entry.comparisons)


def best(entries: Iterable[Entry]) -> Entry | None:
    """The least restricted, then the most thorough, then the newest."""
    return max(entries, key=_preference, default=None)


def covering(entries: Iterable[Entry], platform: Platform, options: Options) -> Entry | None:
    """A search that makes a new one needless."""
    same = [entry for entry in entries if entry.platform == platform and entry.restrictions == options.restrictions]
    same = [entry for entry in same if entry.result.effort.cold_l2 == options.cold_l2]
    return best(same) if any(entry.result.effort.covers(options) for entry in same) else None


def look_up(store: Store, graph: Computation, platform: Platform, restrictions: Restrictions) -> Entry | Miss:
    entries = store.entries(graph.key)
    if not entries:
        return Miss(_nearest_problem(store, graph))
    hit = best(entry for entry in entries if not any(_differences(entry, platform, restrictions)))
    if hit:
        return hit
    nearest = min((_differences(entry, platform, restrictions) for entry in entries), key=_distance)
    return Miss("; ".join(filter(None, nearest)), stale=not any(nearest[:-1]))


def _differences(entry: Entry, platform: Platform, restrictions: Restrictions) -> tuple[str, str, str, str]:
    """What keeps the entry from serving, the gravest first."""
    (gpu, software, kind), running = entry.platform, platform.software
    forbidden = restrictions.forbids(entry.result.built.needs)
    return (
        "stored by a replay, which is never served" if kind != platform.kind else "",
        f"stored for {gpu}, running on {platform.gpu}" if gpu != platform.gpu else "",
        f"the stored plan uses {' and '.join(forbidden)}, which the request forbids" if forbidden else "",
        f"stored for {software.apart_from(running)}, running {running.apart_from(software)}" * (software != running),
    )


def _distance(differences: tuple[str, ...]) -> tuple[bool, ...]:
    return tuple(map(bool, differences))


def _nearest_problem(store: Store, graph: Computation) -> str:
    if isinstance(graph, Graph):
        for argument, sibling in _siblings(graph):
            if store.paths(sibling.key):
                return f"stored for {argument} {getattr(sibling, argument)}, asked for {getattr(graph, argument)}"
    return f"no entry for this graph in {store.location}"


def _siblings(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """The same graph in another dtype or layout. Searching the whole cache would make a miss slow."""
    others = {"dtype": ("float16", "bfloat16", "float32"), "layout": ("nchw", "nhwc", "bhsd", "bshd", "nn", "nt")}
    for argument, values in others.items():
        for value in values:
            with contextlib.suppress(ArgumentError):
                if (sibling := BUILDERS[graph.op](**graph.arguments | {argument: value})) != graph:
                    yield argument, sibling
