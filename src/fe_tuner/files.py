"""Writing and locking files that other processes, on other machines too, use at the same time."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import ArgumentError

TEMPORARY_SUFFIX = ".tmp"
_USUAL_FILE_BYTES = 2**16


@contextlib.contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Open a file that appears whole or not at all, with the permissions that the umask gives."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(12).hex()}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def write_fault(folder: Path) -> str | None:
    """Why no file could be written in this folder, which need not exist yet. None if one could."""
    import tempfile

    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    try:
        with tempfile.TemporaryFile(dir=existing) as file:  # permissions would not show a full disk
            file.write(bytes(_USUAL_FILE_BYTES))
    except OSError as error:
        return str(error.strerror)
    return None


@contextlib.contextmanager
def locked(path: Path, patience_s: float) -> Iterator[bool]:
    """Hold a lock that the system frees when its owner dies. Yields False if the wait ran out.

    Where the file system is read-only or has no locks, there is nobody to wait for, and it yields True.
    """
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(_open_lock(path))
            in_time = _wait_for(file, time.monotonic() + patience_s)
            if in_time:  # closing alone would leave it locked in a forked child
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
        except OSError:
            in_time = True
        yield in_time


def _open_lock(path: Path) -> BinaryIO:
    try:
        return open(path, "ab")  # NFS locks need a file that is open for writing
    except PermissionError:
        return open(path, "rb")  # another user made it; on a local disk, reading is enough


def _wait_for(file: BinaryIO, deadline: float) -> bool:
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)


def write_output(path: Path, data: bytes, may_replace: Callable[[Path], bool], refusal: str) -> None:
    """Write a file that the user has named. Raises with `refusal` if it exists and `may_replace` says no."""
    target = Path(os.path.realpath(path))  # a link stays a link
    try:
        if target.exists() and not may_replace(target):
            raise ArgumentError(refusal)
        with atomic_write(target) as file:
            file.write(data)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error
