"""Graph, cache, search, cache: the path that the GPU and a replay share."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from ..cache import Store
from ..cache.choose import covering
from ..cache.entry import Entry
from ..cache.nearest import nearest_recipes
from ..candidates import all_sources
from ..errors import CacheError
from ..hardware import Platform
from ..ops import Computation, describe
from ..program import Recipe
from ..search.bench import Bench
from ..search.options import Options
from ..search.search import search

log = logging.getLogger("fe_tuner")

# How long a process waits for another that is tuning the same graph, on top of its budget.
PATIENCE_S = 120.0

OpenBench = Callable[[], AbstractContextManager[Bench]]


class Tuned(NamedTuple):
    entry: Entry
    fresh: bool  # whether it took a search
    stored: bool = True


def stored_or_searched(
    graph: Computation,
    options: Options,
    platform: Platform,
    open_bench: OpenBench,
    store: Store,
    name: str = "",
    open_in_worker: OpenBench | None = None,
    other_names: tuple[str, ...] = (),
) -> Tuned:
    """The entry of a stored search that looked as hard, or else of a new one, which is stored.

    `open_in_worker` is used if a neighbour's recipe may crash, and `open_bench` would not survive that.
    """
    if entry := covering(store.entries(graph.key), graph, platform, options):
        return Tuned(entry, fresh=False)
    with store.turn(graph.key, platform, PATIENCE_S + (options.budget or 0)) as in_time:
        if not in_time:
            log.warning("another process is still tuning %s; tuning it here too", name or describe(graph.problem))
        entries = [file.entry for file in store.files(graph.key) if file.entry]  # with what others added meanwhile
        if entry := covering(entries, graph, platform, options):
            return Tuned(entry, fresh=False)
        neighbours = neighbours_for(graph, options, platform, store)
        if open_in_worker and not all(recipe.listed for recipe in neighbours):
            open_bench = open_in_worker
        entry = searched(graph, options, platform, open_bench, name, entries, neighbours)
        if options.search == "nearest" and store.write_fault(graph.key):  # as a service's bundle is, so it is no fault
            return Tuned(entry, fresh=True, stored=False)
        return keep(store, entry._replace(other_names=other_names))


def neighbours_for(graph: Computation, options: Options, platform: Platform, store: Store) -> list[Recipe]:
    only_the_first_guess = options.search == "heuristic" and options.limit == 1
    return [] if only_the_first_guess else nearest_recipes(store, graph, platform)


def keep(store: Store, entry: Entry) -> Tuned:
    try:
        store.add(entry.key, entry.encode())
    except CacheError as error:
        log.warning("the plan for %s is not stored: %s", entry.name or describe(entry.problem), error)
        return Tuned(entry, fresh=True, stored=False)
    return Tuned(entry, fresh=True)


def searched(
    graph: Computation,
    options: Options,
    platform: Platform,
    open_bench: OpenBench,
    name: str = "",
    earlier: Sequence[Entry] = (),
    neighbours: Sequence[Recipe] = (),
) -> Entry:
    assert graph == graph.anonymous  # a program calls its buffers by name, and names are no part of a key
    same_gpu = [entry for entry in earlier if entry.platform.has_gpu_of(platform)]
    winners = [entry.result.program for entry in sorted(same_gpu, key=lambda entry: -entry.created)]
    trials = (trial for entry in earlier if entry.platform == platform for trial in entry.result.trials)
    dangers = [trial for trial in trials if trial.dangerous]
    if options.force:  # a busy GPU can make a candidate seem slow
        dangers = [trial for trial in dangers if trial.outcome != "slow"]
    with open_bench() as bench:
        result = search(bench, graph, options, all_sources(), name, winners, dangers, neighbours)
    return Entry(name, graph.problem, platform, options.restrictions, result, time.time())
