"""Two stores as one, such as a saved model's file over the user's cache."""

import contextlib

from ..hardware import Platform
from .entry import LARGEST_ENTRY_BYTES
from .store import Store


class Layered(Store):
    """Reads the entries of both, and adds to `below`."""

    def __init__(self, above: Store, below: Store) -> None:
        super().__init__(above.location)
        self._above, self._below = above, below

    def paths(self, key: str | None = None) -> list[str]:
        return list(dict.fromkeys([*self._above.paths(key), *self._below.paths(key)]))

    def read(self, path: str, most: int = LARGEST_ENTRY_BYTES) -> bytes:
        return (self._above if path in self._above.paths(path.split("/")[1]) else self._below).read(path, most)

    def index(self) -> str:
        return self._above.index() + self._below.index()

    def write_fault(self, key: str) -> str | None:
        return self._below.write_fault(key)

    def add(self, key: str, data: bytes) -> None:
        self._below.add(key, data)

    def turn(self, key: str, platform: Platform, patience_s: float) -> contextlib.AbstractContextManager[bool]:
        return self._below.turn(key, platform, patience_s)
