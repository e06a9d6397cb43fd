"""The strides that a slice of a larger buffer may have."""

from collections.abc import Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ..tensor import ALIGNMENT, MOST_ELEMENTS, Tensor

Strides = tuple[int, ...]


def checked_strides(name: str, value: Any, packed: Tensor, order: Sequence[int]) -> Strides | None:
    """The strides, or None if they leave no gaps. `order` has the dimensions from the outermost to the innermost."""
    if value is None:
        return None
    if not arguments.is_sequence(value) or len(value) != len(packed.shape):
        raise ArgumentError(
            f"{name} must be {len(packed.shape)} strides, in elements, in the order of the shape, not {value!r}"
        )
    strides, usual, span = list(packed.strides), 1, 1
    for axis in reversed(order):
        size, stride = packed.shape[axis], arguments.integer(f"{name}[{axis}]", value[axis], 0, MOST_ELEMENTS)
        if size > 1 and stride < span:
            raise ArgumentError(
                f"{name}[{axis}] must be at least {span}, not {stride}: elements would overlap, or lie in another "
                f"order than the layout's. With no gaps, {packed.name} has strides {packed.strides}"
            )
        strides[axis] = stride if size > 1 else usual  # which is never used, and so must not change the key
        usual, span = strides[axis] * size, span + strides[axis] * (size - 1)
    if span > MOST_ELEMENTS:
        raise ArgumentError(f"{name} would spread {packed.name} over more than 2^40 elements")
    return None if tuple(strides) == packed.strides else tuple(strides)


def suits_cudnn(tensor: Tensor, packed: Tensor) -> bool:
    """Whether it is as aligned as the packed tensor, and as easy to index. A misaligned access breaks the context."""
    changed = [own for own, usual in zip(tensor.strides, packed.strides) if own != usual]
    is_aligned = all(stride * tensor.itemsize % ALIGNMENT == 0 for stride in changed)
    return not changed or (is_aligned and 1 in tensor.strides and tensor.nbytes < 2**31)
