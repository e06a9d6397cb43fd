"""Small inputs that may be given as Python numbers: lengths, offsets, page tables, seeds, scales and scalars."""

import itertools
import struct
from collections.abc import Callable
from typing import Any

from .. import arguments
from ..errors import ArgumentError
from .tensor import Tensor

_FLOAT32_RANGE = (2.0**-126, 2.0**127)


def _lengths(tensor: Tensor, value: Any) -> list[int]:
    """A length for each sequence. Those that are left out are padding, and have length 0."""
    [batch], [longest] = tensor.shape, tensor.limits
    return _row(tensor.name, value if arguments.is_sequence(value) else [value] * batch, batch, longest)


def _offsets(tensor: Tensor, value: Any) -> list[int]:
    [count], (total, longest) = tensor.shape, tensor.limits
    offsets = _row(tensor.name, value, count, total)[: len(value)]
    if offsets[:1] != [0] or not all(0 <= end - start <= longest for start, end in itertools.pairwise(offsets)):
        raise ArgumentError(f"{tensor.name} must start at 0, and rise by 0 to {longest} for each sequence")
    return offsets + offsets[-1:] * (count - len(offsets))


def _pages(tensor: Tensor, value: Any) -> list[int]:
    (batch, columns), [last] = tensor.shape, tensor.limits
    if not arguments.is_sequence(value) or len(value) > batch:
        raise ArgumentError(f"{tensor.name} must be a list of pages for each of at most {batch} sequences")
    rows = [*value, *[()] * (batch - len(value))]
    return [page for row in rows for page in _row(f"a row of {tensor.name}", row, columns, last)]


def _row(name: str, value: Any, count: int, most: int) -> list[int]:
    if not arguments.is_sequence(value):
        raise ArgumentError(f"{name} must be a list of integers, not {value!r}")
    if len(value) > count:
        raise ArgumentError(f"{name} has {len(value)} values, and the plan takes at most {count}")
    return [arguments.integer(name, item, 0, most) for item in value] + [0] * (count - len(value))


def _seed(tensor: Tensor, value: Any) -> list[int]:
    return [arguments.integer(tensor.name, _single(value), -(2**63), 2**64 - 1) % 2**64]


def _scale(tensor: Tensor, value: Any) -> list[float]:
    scale = arguments.number(tensor.name, _single(value))
    if not _FLOAT32_RANGE[0] <= scale <= _FLOAT32_RANGE[1]:
        raise ArgumentError(f"{tensor.name} must be positive and fit a float32, not {scale!r}")
    return [scale]


def _number(tensor: Tensor, value: Any) -> list[float]:
    number = arguments.number(tensor.name, _single(value))
    if abs(number) > _FLOAT32_RANGE[1]:
        raise ArgumentError(f"{tensor.name} must fit a float32, not be {number!r}")
    return [number]


def _single(value: Any) -> Any:
    return value[0] if arguments.is_sequence(value) and len(value) == 1 else value


# By role: the check, and the code of `struct`.
HOST_ROLES: dict[str, tuple[Callable[[Tensor, Any], list[Any]], str]] = {
    "lengths": (_lengths, "i"),
    "offsets": (_offsets, "i"),
    "pages": (_pages, "i"),
    "seed": (_seed, "Q"),
    "scale": (_scale, "f"),
    "number": (_number, "f"),
}


def host_bytes(tensor: Tensor, value: Any) -> bytes:
    """The tensor's contents, once the value has been checked."""
    check, code = HOST_ROLES[tensor.role]
    values = check(tensor, value)
    return struct.pack(f"{len(values)}{code}", *values)
