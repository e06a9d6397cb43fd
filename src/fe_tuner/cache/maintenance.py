"""Moving entries between stores, and choosing those to remove."""

import os
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import ArgumentError, CacheError
from ..hardware import Software
from .bundle import require_replaceable, write_bundle
from .entry import NewerFormat
from .store import ENTRY_PATH, File, Folder, Store, Unreadable, entry_path


def existing(store: Store) -> Store:
    if not os.path.exists(store.location):
        raise ArgumentError(f"there is no cache or bundle at {store.location}")
    return store


def require_cache(store: Store) -> Store:
    """Refuses a folder that has no entry of its own, and holds caches or bundles."""
    if isinstance(existing(store), Folder) and not _has_an_entry(store.location):
        for pattern in ("*/??/*/*.entry", "*/*/??/*/*.entry", "*.zip", "*/*.zip"):
            if any(store.location.glob(pattern)):
                sources = store.location / pattern.removesuffix("/??/*/*.entry")
                raise ArgumentError(f"{store.location} has no entries of its own; name what it holds, as in {sources}")
    return store


def _has_an_entry(folder: Path) -> bool:
    """Stops at the first, where `Folder.paths` would list the whole cache."""
    return any(ENTRY_PATH.fullmatch(str(path.relative_to(folder))) for path in folder.glob("??/*/*.entry"))


def faults_of(store: Store) -> tuple[int, dict[str, str]]:
    """How many entries are sound, and what is wrong with each other file or folder."""
    outcomes = {file.path: file.fault for file in store.files()}
    faults = {path: str(fault) for path, fault in outcomes.items() if fault}
    return len(outcomes) - len(faults), faults | store.unlisted


class Exported(NamedTuple):
    entries: int
    other_graphs: int  # that have a plan, and were not asked for


def export_bundle(
    store: Store, target: Path, gpus: Sequence[str] = (), keys: Collection[str] | None = None
) -> Exported:
    """Write the real plans for these GPUs and problems, or for all."""
    require_replaceable(target)
    others: set[str] = set()
    return Exported(write_bundle(target, _exported(store, gpus, keys, others)), len(others))


def _exported(
    store: Store, gpus: Sequence[str], keys: Collection[str] | None, others: set[str]
) -> Iterator[tuple[str, bytes]]:
    unseen, unreadable = set(gpus), {}
    for file in store.latest_files():
        if isinstance(file.fault, Unreadable):
            unreadable[file.path] = str(file.fault)
        elif not (entry := file.entry):
            store.warn_of(file)
        elif entry.platform.kind == "plan":
            names = set(filter(entry.platform.gpu.is_called, gpus))
            if gpus and not names:
                continue
            if keys is None or entry.key in keys:
                unseen -= names
                yield file.path, file.data
            else:
                others.add(entry.key)
    if faults := unreadable | store.unlisted:
        path, fault = next(iter(faults.items()))
        raise CacheError(f"no bundle is written, since it could lack plans: {store.location / path} {fault}")
    if unseen:  # a slip in one name must not ship a bundle without that GPU
        raise CacheError(f"there is no plan to export for {' or '.join(sorted(unseen))}")


def import_stores(sources: Sequence[Store], target: Folder) -> tuple[int, int]:
    """Merge, after every entry of every source has been checked. Returns how many were added and already there."""
    for source in sources:
        if faults := faults_of(source)[1]:
            path, fault = next(iter(faults.items()))
            raise CacheError(f"{source.location} is refused, and nothing was changed: {path} {fault}")
    added = present = 0
    for source in sources:
        for file, entry in source.sound_files():
            if _holds(target, entry_path(entry.key, file.data), file.data):
                present += 1
            else:
                target.add(entry.key, file.data)
                added += 1
    return added, present


def _holds(folder: Folder, path: str, data: bytes) -> bool:
    try:
        return folder.read(path) == data
    except (OSError, CacheError):
        return False


class Selection(NamedTuple):
    """An entry is selected if it meets every condition that is set."""

    stale_under: Software | None = None
    older_than_s: float | None = None
    gpu: str | None = None
    replayed: bool = False
    damaged: bool = False

    def selects(self, file: File) -> bool:
        entry = file.entry
        if entry is None:
            # What a later version wrote, or what we may not read, is not ours to judge.
            return self.damaged and not isinstance(file.fault, NewerFormat | Unreadable)
        if self == Selection(damaged=True):
            return False
        return (
            (self.stale_under is None or entry.platform.software != self.stale_under)
            and (self.older_than_s is None or time.time() - entry.created > self.older_than_s)
            and (self.gpu is None or entry.platform.gpu.is_called(self.gpu))
            and (not self.replayed or entry.platform.kind == "replay")
        )
