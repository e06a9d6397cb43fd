"""Graph, cache, search, cache: the path that the GPU and a replay share."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from ..cache import Store
from ..cache.choose import covering
from ..cache.entry import Entry
from ..candidates import all_sources
from ..errors import CacheError
from ..hardware import Platform
from ..ops import Computation, describe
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
    graph: Computation, options: Options, platform: Platform, open_bench: OpenBench, store: Store, name: str = ""
) -> Tuned:
    if entry := covering(store.entries(graph.key), graph, platform, options):
        return Tuned(entry, fresh=False)
    with store.turn(graph.key, platform, PATIENCE_S + (options.budget or 0)) as in_time:
        if not in_time:
            log.warning("another process is still tuning %s; tuning it here too", name or describe(graph.problem))
        entries = [file.entry for file in store.files(graph.key) if file.entry]  # with what others added meanwhile
        if entry := covering(entries, graph, platform, options):
            return Tuned(entry, fresh=False)
        return keep(store, searched(graph, options, platform, open_bench, name, entries))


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
) -> Entry:
    same_gpu = [entry for entry in earlier if entry.platform.has_gpu_of(platform)]
    winners = [entry.result.program for entry in sorted(same_gpu, key=lambda entry: -entry.created)]
    trials = (trial for entry in earlier if entry.platform == platform for trial in entry.result.trials)
    dangers = [trial for trial in trials if trial.dangerous]
    with open_bench() as bench:
        result = search(bench, graph, options, all_sources(), name, winners, dangers)
    return Entry(name, graph.problem, platform, options.restrictions, result, time.time())
