"""Tunes many graphs in turn, so that one graph's failure does not stop the others."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from .cache import Store
from .cache.choose import best, covering
from .cache.entry import Entry, Platform
from .errors import NoPlanError
from .gpu.device import open_device
from .ops import Graph, describe, rebuild
from .search.bench import Bench
from .search.options import Options
from .tuning import Tuned, stored_or_searched
from .workload.expand import Item


class Machine(NamedTuple):
    """A GPU, or a replay of one."""

    platform: Platform
    open_bench: Callable[[Graph, Options], AbstractContextManager[Bench]]


def gpu_machine(device: Any) -> Machine:
    from .benches import open_gpu_bench

    gpu = open_device(device)
    return Machine(gpu.platform, functools.partial(open_gpu_bench, gpu))


class Row(NamedTuple):
    item: Item
    entry: Entry | None
    fresh: bool
    seconds: float
    failure: str | None


def tune_items(items: Iterable[Item], machine: Machine, store: Store) -> Iterator[Row]:
    done: dict[tuple[Graph, Options], Tuned] = {}  # equal graphs are tuned once, also when forced
    for item in items:
        started = time.perf_counter()
        request = graph, options = item.graph, item.options.applied_to(item.graph)
        try:
            bench = functools.partial(machine.open_bench, graph, options)
            tuned = done.get(request) or stored_or_searched(graph, options, machine.platform, bench, store, item.name)
        except NoPlanError as error:
            yield Row(item, None, True, time.perf_counter() - started, str(error))
        else:
            done[request] = tuned._replace(fresh=False)
            failure = None if tuned.stored else f"the plan could not be stored in {store.location}"
            yield Row(item, tuned.entry, tuned.fresh, time.perf_counter() - started, failure)


def stale_work(store: Store, platform: Platform) -> list[tuple[Entry, Item | None]]:
    """Each search for this GPU that has not been repeated with this software, and the item that repeats it.

    A user's own pygraph has no item: only its owner can build it.
    """
    groups: dict[tuple[str, object], list[Entry]] = {}
    for _, entry in store.sound_files():
        if entry.platform._replace(software=platform.software) == platform:
            groups.setdefault((entry.key, entry.restrictions), []).append(
                entry._replace(result=entry.result._replace(trials=(), built=entry.result.built._replace(blobs=())))
            )
    work = []
    for entries in groups.values():
        if old := best(entry for entry in entries if entry.platform != platform):
            effort = old.result.effort
            options = Options(effort.limit, effort.search, effort.budget, False, *old.restrictions, effort.cold_l2)
            if not covering(entries, platform, options):
                graph = rebuild(old.problem)
                work.append((old, Item(old.name or describe(old.problem), graph, options) if graph else None))
    return sorted(work, key=lambda pair: pair[0].created)
