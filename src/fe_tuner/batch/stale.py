"""The searches that an upgrade has made stale."""

from collections import defaultdict

from ..cache import Store
from ..cache.choose import covering, most_thorough
from ..cache.entry import Entry
from ..hardware import Platform
from ..ops import describe, rebuild
from ..search.options import Options
from ..workload.expand import Item


def stale_work(store: Store, platform: Platform) -> list[tuple[Entry, Item | None]]:
    """Each search for this GPU that was made with other software or older sources, and the item that repeats it.

    A user's own pygraph has no item: only its owner can build it.
    """
    work = []
    for key in store.problem_keys():
        groups = defaultdict(list)
        for entry in store.entries(key):
            if entry.platform.has_gpu_of(platform):
                groups[entry.restrictions, entry.result.effort.cold_l2].append(entry)
        for entries in groups.values():
            graph = rebuild(entries[0].problem)
            old = most_thorough(entry for entry in entries if not covering(entries, graph, platform, _options(entry)))
            if old:  # kept without its megabytes of native code
                old = old._replace(result=old.result._replace(trials=(), built=old.result.built._replace(blobs=())))
                work.append((old, Item(old.name or describe(old.problem), graph, _options(old)) if graph else None))
    return sorted(work, key=lambda pair: pair[0].created)


def _options(entry: Entry) -> Options:
    effort = entry.result.effort
    return Options(effort.limit, effort.search, effort.budget, False, *entry.restrictions, effort.cold_l2)
