"""Compiled Triton kernels on disk. A hit in Triton's own cache would first import Triton, and hash all of its files."""

import contextlib
import functools
import hashlib
import importlib.util
import os
from pathlib import Path

from ...files import atomic_write

_PACKAGE = Path(__file__).parents[2]
_OWN_CODE = ("kernels/**/*.py", "fusion/*.py", "gpu/runtime/*compiler.py")


def has(source: str, capability: str) -> bool:
    return os.path.exists(_path(source, capability))


def read(source: str, capability: str) -> bytes | None:
    try:
        return _path(source, capability).read_bytes()
    except OSError:
        return None


def write(source: str, capability: str, blob: bytes) -> None:
    with contextlib.suppress(OSError), atomic_write(_path(source, capability)) as file:
        file.write(blob)


def _path(source: str, capability: str) -> Path:
    """It ignores TRITON_CACHE_DIR, which Inductor changes as a program runs."""
    name = hashlib.sha256(repr((_code(), capability, source)).encode()).hexdigest()
    return Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "fe_tuner", name)


@functools.cache
def _code() -> str:
    """A hash of our kernels, and of what tells one build of Triton from another."""
    found = hashlib.sha256()
    for path in sorted(path for pattern in _OWN_CODE for path in _PACKAGE.glob(pattern)):
        found.update(path.read_bytes())
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        found.update(Path(triton.origin).read_bytes())  # which has the version
        found.update(repr([path.stat().st_size for path in Path(triton.origin).parent.glob("_C/libtriton*")]).encode())
    return found.hexdigest()
