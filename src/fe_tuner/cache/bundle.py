"""A bundle: entries in one zip file, to be read in place or merged into a folder."""

import functools
import json
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..errors import CacheError
from ..files import atomic_write
from .entry import LARGEST_ENTRY_BYTES
from .index import index_line
from .store import ENTRY_PATH, Store

FORMAT = 1
LARGEST_BUNDLE_BYTES = 4 * 2**30  # packed or unpacked
_MANIFEST = "bundle.json"
_MOST_INDEXED = 400_000  # problems, which keeps the manifest under the limit on a member
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)


class Bundle(Store):
    def __init__(self, location: Path) -> None:
        super().__init__(location)
        self._by_key: dict[str, list[str]] = defaultdict(list)
        try:
            self._check_size("it", location.stat().st_size, LARGEST_BUNDLE_BYTES)
            self._zip = zipfile.ZipFile(location)
            self._read_members()
        except (*_ZIP_FAULTS, KeyError, TypeError) as error:
            raise CacheError(f"{location} is damaged, or is not a bundle: {error}") from None

    def _read_members(self) -> None:
        members = self._zip.infolist()
        self._check_size("unpacked, it", sum(member.file_size for member in members), LARGEST_BUNDLE_BYTES)
        for member in members:
            self._check_size(repr(member.filename), member.file_size, LARGEST_ENTRY_BYTES)
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{member.filename!r} is packed by an unknown method")
        manifest = json.loads(self.read(_MANIFEST))
        if manifest["format"] != FORMAT:
            raise CacheError(
                f"{self.location} has format {manifest['format']!r}, and this fe_tuner reads {FORMAT}; upgrade it"
            )
        self._index = manifest.get("index")
        names = [member.filename for member in members if member.filename != _MANIFEST]
        for name in names:
            if not (match := ENTRY_PATH.fullmatch(name)):
                raise CacheError(f"{self.location} is refused: {name!r} is not the path of an entry in a cache folder")
            self._by_key[match[2]].append(name)
        if not manifest["entries"] == len(names) == len(set(names)):
            raise ValueError(f"it should hold {manifest['entries']} entries, and holds {len(set(names))}")

    def _check_size(self, what: str, size: int, limit: int) -> None:
        if size > limit:
            raise CacheError(
                f"{self.location} is refused: {what} has {size} bytes, over the limit of {limit >> 20} MiB"
            )

    def paths(self, key: str | None = None) -> list[str]:
        return self._by_key.get(key, []) if key else [path for paths in self._by_key.values() for path in paths]

    def index(self) -> str:
        if not isinstance(self._index, str):
            self._index = self._index_of(self.paths())
        return self._index

    def read(self, path: str, most: int = LARGEST_ENTRY_BYTES) -> bytes:
        member = self._zip.getinfo(path)
        try:
            with self._zip.open(member) as file:
                return file.read(min(most, member.file_size + 1))  # never unpack more than was declared
        except _ZIP_FAULTS as error:
            raise ValueError(error) if path == _MANIFEST else CacheError(f"is damaged: {error}") from None


def open_bundle(location: Path) -> Bundle:
    """Open a bundle. Its directory is read once for each version of the file, so that lookups stay quick."""
    status = location.stat()
    # Forked processes would share the open file's position, so each opens its own.
    return _open_version(location.absolute(), (status.st_ino, status.st_ctime_ns, status.st_size, os.getpid()))


@functools.lru_cache(maxsize=8)
def _open_version(location: Path, version: tuple[int, ...]) -> Bundle:
    return Bundle(location)


def write_bundle(location: Path, files: Iterable[tuple[str, bytes]]) -> int:
    """Write entries, and return how many. Equal entries give equal bytes, so an image layer stays cached."""
    count = size = 0
    index: dict[str, str] = {}
    try:
        with atomic_write(location) as file, zipfile.ZipFile(file, "w") as archive:
            for path, data in files:
                count, size = count + 1, size + len(data)
                if size > LARGEST_BUNDLE_BYTES:
                    raise CacheError(f"the bundle would be over the limit of {LARGEST_BUNDLE_BYTES >> 20} MiB")
                archive.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED)
                index[path.split("/")[1]] = index_line(path.split("/")[1], data)
            if not count:
                raise CacheError("there is no plan to export")
            manifest: dict[str, object] = {"format": FORMAT, "entries": count}
            if len(index) <= _MOST_INDEXED:
                manifest["index"] = "".join(index.values())
            archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest), zipfile.ZIP_DEFLATED)
    except OSError as error:
        raise CacheError(f"cannot write {location}: {error.strerror}") from error
    return count
