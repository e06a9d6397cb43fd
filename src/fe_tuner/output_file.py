"""Writes a file that the user has named, whole or not at all."""

import os
from collections.abc import Callable
from pathlib import Path

from .cache.files import atomic_write
from .errors import ArgumentError


def write_output(path: Path, data: bytes, may_replace: Callable[[Path], bool], refusal: str) -> None:
    """`refusal` is the error for something that is there already, and that `may_replace` turns down."""
    target = Path(os.path.realpath(path))  # a link stays a link
    try:
        if target.exists() and not may_replace(target):
            raise ArgumentError(refusal)
        with atomic_write(target) as file:
            file.write(data)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error
