"""Entries, and the folders and bundles that hold them. Standard library only."""

import os
from pathlib import Path

from ..errors import ArgumentError
from .store import Folder, Store

__all__ = ["CachePath", "Store", "open_store"]

CachePath = str | os.PathLike[str] | None


def open_store(cache: CachePath) -> Store:
    """Open a file as a bundle, and any other path as a folder, which need not exist yet."""
    if cache is None:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        cache = os.environ.get("FE_TUNER_CACHE") or user_cache / "fe_tuner"
    if not isinstance(cache, str | os.PathLike) or cache == "" or "\0" in str(cache):
        raise ArgumentError(f"cache must be the path of a folder or a bundle, not {cache!r}")
    location = Path(os.path.expanduser(cache)).absolute()
    if os.path.isfile(location):
        from .bundle import open_bundle

        return open_bundle(location)
    return Folder(location)
