"""Fills and inspects the gaps of a slice. `words` is its span as unsigned integers, in NumPy or CuPy."""

from typing import Any

import numpy as np

from ...ops.tensor import Tensor
from .kernels import GUARD_PATTERN


def _elements(xp: Any, words: Any, tensor: Tensor) -> Any:
    return xp.lib.stride_tricks.as_strided(words, tensor.shape, [step * tensor.itemsize for step in tensor.strides])


def _repeated(byte: int, words: Any) -> Any:
    return np.frombuffer(bytes([byte]) * words.itemsize, words.dtype)[0]


def fill_gaps(xp: Any, words: Any, tensor: Tensor, byte: int) -> None:
    elements = _elements(xp, words, tensor)
    kept = elements.copy()
    words[...] = _repeated(byte, words)
    elements[...] = kept


def changed_gaps(xp: Any, words: Any, tensor: Tensor) -> int:
    """How many elements of the gaps no longer hold the guards' pattern."""
    pattern = _repeated(GUARD_PATTERN, words)
    return int((words != pattern).sum()) - int((_elements(xp, words, tensor) != pattern).sum())
