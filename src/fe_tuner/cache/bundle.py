"""A bundle: entries in one zip file, to be read in place or merged into a folder. It may hold a saved model too."""

import functools
import json
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ArgumentError, CacheError
from ..files import atomic_write
from .entry import LARGEST_ENTRY_BYTES
from .index import index_line
from .store import ENTRY_PATH, Store

FORMAT = 1
LARGEST_BUNDLE_BYTES = 4 * 2**30  # packed or unpacked
_MANIFEST, _MODEL = "bundle.json", "model/"
_MOST_INDEXED = 400_000  # problems, which keeps the manifest under the limit on a member
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)


class SavedModel(NamedTuple):
    """What a bundle says of its model. A later version may add fields, and must keep these."""

    name: str
    made_for: dict[str, str]  # the GPU, and the version of each piece of software
    options: dict[str, Any]  # the backend's, that shaped its code
    calls: list[str]  # for each piece of code, the arguments that it takes
    step: dict[str, int]  # how often the first piece runs each graph on its plan, by the graph's key

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "SavedModel":
        calls, step = list(map(str, data["calls"])), {key: int(count) for key, count in dict(data["step"]).items()}
        return cls(str(data["name"]), dict(data["made_for"]), dict(data["options"]), calls, step)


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
        self.model = SavedModel.from_json(manifest["model"]) if "model" in manifest else None
        self._model_files = manifest.get("model_files", 0)
        names = [member.filename for member in members if member.filename != _MANIFEST]
        names = [name for name in names if not (self.model and name.startswith(_MODEL))]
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

    def model_files(self) -> dict[str, bytes]:
        """The files of the saved model's code. Raises CacheError if any part of the bundle is damaged."""
        try:
            if damaged := self._zip.testzip():
                raise ValueError(f"{damaged} fails its checksum")
            names = [name for name in self._zip.namelist() if name.startswith(_MODEL)]
            if len(names) != self._model_files:
                raise ValueError(f"it should hold {self._model_files} files of code, and holds {len(names)}")
            return {name.removeprefix(_MODEL): self._zip.read(name) for name in names}
        except _ZIP_FAULTS as error:
            raise CacheError(f"{self.location} is damaged: {error}") from None


def require_replaceable(target: Path) -> None:
    if os.path.exists(target) and not (os.path.isfile(target) and os.path.getsize(target) == 0):  # as mktemp leaves it
        try:
            Bundle(target)
        except CacheError as error:
            raise ArgumentError(f"{target} exists, and only a bundle is replaced: {error}") from None


def open_bundle(location: Path) -> Bundle:
    """Open a bundle. Its directory is read once for each version of the file, so that lookups stay quick."""
    status = location.stat()
    # Forked processes would share the open file's position, so each opens its own.
    return _open_version(location.absolute(), (status.st_ino, status.st_ctime_ns, status.st_size, os.getpid()))


@functools.lru_cache(maxsize=8)
def _open_version(location: Path, version: tuple[int, ...]) -> Bundle:
    return Bundle(location)


def write_bundle(
    location: Path,
    files: Iterable[tuple[str, bytes]],
    model: SavedModel | None = None,
    model_files: Mapping[str, bytes] | None = None,
) -> int:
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
            for name, data in (model_files or {}).items():
                if len(data) > LARGEST_ENTRY_BYTES:
                    raise CacheError(f"the model's {name} would be over the limit of {LARGEST_ENTRY_BYTES >> 20} MiB")
                archive.writestr(zipfile.ZipInfo(_MODEL + name), data, zipfile.ZIP_DEFLATED)
            if not (count or model):
                raise CacheError("there is no plan to export")
            manifest: dict[str, object] = {"format": FORMAT, "entries": count}
            if model:
                manifest |= {"model": model._asdict(), "model_files": len(model_files or {})}
            if len(index) <= _MOST_INDEXED:
                manifest["index"] = "".join(index.values())
            archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest), zipfile.ZIP_DEFLATED)
    except OSError as error:
        raise CacheError(f"cannot write {location}: {error.strerror}") from error
    return count
