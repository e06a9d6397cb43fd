"""The searches that an upgrade has made stale."""

from ..cache import Store
from ..cache.choose import best, covering
from ..cache.entry import Entry, Platform
from ..ops import describe, rebuild
from ..search.options import Options
from ..workload.expand import Item


def stale_work(store: Store, platform: Platform) -> list[tuple[Entry, Item | None]]:
    """Each search for this GPU that has not been repeated with this software, and the item that repeats it.

    A user's own pygraph has no item: only its owner can build it.
    """
    groups: dict[tuple[str, object], list[Entry]] = {}
    for _, entry in store.sound_files():
        if entry.platform.has_gpu_of(platform):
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
