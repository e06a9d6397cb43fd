"""Compiles and launches the kernels in kernels.cu."""

import functools
from pathlib import Path
from typing import Any

from ...ops.kernel import cuda_source
from ..system import loader

MAX_TERMS = 8  # cuDNN's tensors have at most 8 dimensions
GUARD_BYTES = 64 * 1024
GUARD_PATTERN = 0xA5
_THREADS, _MOST_BLOCKS = 256, 4096


def source() -> str:
    constants = {"MAX_TERMS": MAX_TERMS, "GUARD_BYTES": GUARD_BYTES, "GUARD_PATTERN": GUARD_PATTERN}
    return cuda_source(Path(__file__).with_name("kernels.cu"), **constants)


@functools.cache
def _module() -> Any:
    return loader.cupy().RawModule(code=source())


@functools.cache
def _kernel(name: str) -> Any:
    return _module().get_function(name)


def launch(name: str, count: int, *arguments: Any) -> None:
    """Run on CuPy's current stream, with threads for `count` elements. Python's numbers pass as 64 bits."""
    threads = min(_THREADS, count)
    _kernel(name)((min(_MOST_BLOCKS, -(-count // threads)),), (threads,), arguments)
