"""Where entries are kept: the reading that all stores share, and the folder."""

import contextlib
import hashlib
import itertools
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import CacheError
from ..files import atomic_write, locked, write_fault
from ..hardware import Platform
from ..ops.graph import digest
from .entry import LARGEST_ENTRY_BYTES, Entry, decode
from .index import HEAD_BYTES, index_lines

log = logging.getLogger("fe_tuner")

# The only names that a store reads, writes or removes.
ENTRY_PATH = re.compile(r"([0-9a-f]{2})/(\1[0-9a-f]{62})/[0-9a-f]{32}\.entry")
_SHARD = re.compile("[0-9a-f]{2}")

_unwritten_indexes: dict[Path, str] = {}  # those of read-only folders


class File(NamedTuple):
    """An entry's file, with what it holds or why it cannot be used."""

    path: str
    data: bytes
    entry: Entry | None
    fault: CacheError | None


def entry_path(key: str, data: bytes) -> str:
    """An entry's path. It depends on the content, so stores merge by union and nothing is overwritten."""
    return f"{key[:2]}/{key}/{hashlib.sha256(data).hexdigest()[:32]}.entry"


class Store(ABC):
    def __init__(self, location: Path) -> None:
        self.location = location
        self.unlisted: dict[str, str] = {}  # the folders that could not be listed so far, and why

    def write_fault(self, key: str) -> str | None:
        """Why an entry for this problem could not be added, if it could not."""
        return f"{self.location} is a bundle, which is read-only"

    @abstractmethod
    def paths(self, key: str | None = None) -> list[str]:
        """The paths of one problem's entries, or of all."""

    @abstractmethod
    def read(self, path: str, most: int = LARGEST_ENTRY_BYTES) -> bytes:
        """An entry's file, or its first `most` bytes."""

    @abstractmethod
    def index(self) -> str:
        """The index of the problems' families."""

    def _index_of(self, paths: Iterable[str]) -> str:
        return index_lines(paths, lambda path: self.read(path, HEAD_BYTES))

    def problem_keys(self) -> list[str]:
        return sorted({path.split("/")[1] for path in self.paths()})

    def add(self, key: str, data: bytes) -> None:
        raise CacheError(self.write_fault(key))

    def turn(self, key: str, platform: Platform, patience_s: float) -> contextlib.AbstractContextManager[bool]:
        """Wait until no other process is tuning this problem for this platform."""
        return contextlib.nullcontext(True)

    def files(self, key: str | None = None) -> Iterator[File]:
        for path in self.paths(key):
            try:
                data = self.read(path)
                entry = decode(data)
                if entry.key != path.split("/")[1]:
                    raise CacheError("is damaged: it is filed under another graph's key")
            except FileNotFoundError:  # pruned meanwhile
                continue
            except CacheError as fault:
                yield File(path, b"", None, fault)
            except OSError as error:
                yield File(path, b"", None, Unreadable(f"cannot be read: {error.strerror}"))
            else:
                yield File(path, data, entry, None)

    def latest_files(self, key: str | None = None) -> Iterator[File]:
        """Without those that a copy with more comparisons outdates."""
        for _, group in itertools.groupby(self.files(key), lambda file: file.path.split("/")[1]):
            files = list(group)
            entries = [file.entry for file in files if file.entry]
            yield from (file for file in files if not (file.entry and any(e.outdates(file.entry) for e in entries)))

    def sound_files(self, key: str | None = None, *, latest: bool = False) -> Iterator[tuple[File, Entry]]:
        """The usable entries. Each of the others gets a warning."""
        for file in self.latest_files(key) if latest else self.files(key):
            if file.entry:
                yield file, file.entry
            else:
                self.warn_of(file)

    def warn_of(self, file: File) -> None:
        log.warning("ignoring cache entry %s, which %s", self.location / file.path, file.fault)

    def entries(self, key: str | None = None) -> list[Entry]:
        return [entry for _, entry in self.sound_files(key)]


class Unreadable(CacheError):
    """The system refused to read the file, which may well be sound."""


class Folder(Store):
    def paths(self, key: str | None = None) -> list[str]:
        if key:
            folders = [f"{key[:2]}/{key}"]
        else:
            shards = (shard for shard in self._list("") if _SHARD.fullmatch(shard))
            folders = [f"{shard}/{name}" for shard in shards for name in self._list(shard)]
        found = (f"{folder}/{name}" for folder in folders for name in self._list(folder))
        return [path for path in found if ENTRY_PATH.fullmatch(path)]

    def _list(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(os.path.join(self.location, folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            log.warning("cannot read the cache at %s: %s", self.location / folder, error.strerror)
            self.unlisted[folder or "."] = f"cannot be read: {error.strerror}"
            return []

    def read(self, path: str, most: int = LARGEST_ENTRY_BYTES) -> bytes:
        with open(os.path.join(self.location, path), "rb") as file:
            if os.fstat(file.fileno()).st_size > LARGEST_ENTRY_BYTES:
                raise CacheError(f"is over the limit of {LARGEST_ENTRY_BYTES >> 20} MiB")
            return file.read(most) if most < LARGEST_ENTRY_BYTES else file.read()

    def index(self) -> str:
        return "".join(self._shard_index(shard) for shard in self._list("") if _SHARD.fullmatch(shard))

    def _shard_index(self, shard: str) -> str:
        """Each shard's part is kept in a file, under the shard's time of change, which a new key moves on."""
        file = self.location / "index" / shard
        try:
            stamp = f"{os.stat(self.location / shard).st_mtime_ns}\n"
            text = _unwritten_indexes.get(file) or (file.read_text("ascii", "replace") if file.exists() else "")
        except OSError:
            return ""
        if text.startswith(stamp):
            return text
        lines = text.partition("\n")[2]
        new = set(self._list(shard)).difference(re.findall("[0-9a-f]{64}", lines))
        added = self._index_of(path for key in sorted(new) for path in self.paths(key))
        # A key's folder may still be waiting for its entry, so then the shard is listed again next time.
        fresh = (stamp if added.count("\n") == len(new) else "\n") + lines + added
        try:
            if fresh != text:
                with atomic_write(file, sync=False) as opened:
                    opened.write(fresh.encode())
        except OSError:
            _unwritten_indexes[file] = fresh
        return fresh

    def write_fault(self, key: str) -> str | None:
        fault = write_fault(self.location / key[:2] / key)
        return fault and f"cannot write to the cache at {self.location}: {fault}"

    def add(self, key: str, data: bytes) -> None:
        if len(data) > LARGEST_ENTRY_BYTES:
            raise CacheError(f"the entry would be over the limit of {LARGEST_ENTRY_BYTES >> 20} MiB")
        for tries_left in (2, 1, 0):
            try:
                with atomic_write(self.location / entry_path(key, data)) as file:
                    file.write(data)
                return
            except OSError as error:
                if not (tries_left and isinstance(error, FileNotFoundError)):  # a prune may take the new folder
                    raise CacheError(f"cannot write to the cache at {self.location}: {error.strerror}") from error

    def remove(self, path: str) -> None:
        try:
            (self.location / path).unlink(missing_ok=True)
        except OSError as error:
            raise CacheError(f"cannot remove {self.location / path}: {error.strerror}") from error

    def remove_empty_folders(self) -> None:
        for shard in filter(_SHARD.fullmatch, self._list("")):
            for folder in [*(f"{shard}/{key}" for key in self._list(shard) if len(key) == 64), shard]:
                with contextlib.suppress(OSError):  # it is not empty
                    os.rmdir(self.location / folder)

    def turn(self, key: str, platform: Platform, patience_s: float) -> contextlib.AbstractContextManager[bool]:
        # Locks are kept apart: NFS clients remember a folder's listing, and the entry must be seen at once.
        return locked(self.location / "locks" / key[:2] / digest([key, platform])[:32], patience_s)
