"""Data types, and the description of a tensor that drives validation, allocation and example inputs."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from .. import arguments
from ..errors import ArgumentError


class DType(NamedTuple):
    itemsize: int
    cudnn_name: str
    rounding: float = 0.0  # the largest relative error of rounding to this type
    smallest_normal: float = 0.0
    largest: float = 3.38e38  # FP8 saturates there


DTYPES = {
    "float16": DType(2, "HALF", 2.0**-11, 2.0**-14, 65504.0),
    "bfloat16": DType(2, "BFLOAT16", 2.0**-8, 2.0**-126),
    "float32": DType(4, "FLOAT", 2.0**-24, 2.0**-126),
    "int32": DType(4, "INT32"),
    "float64": DType(8, "DOUBLE", 2.0**-53, 2.0**-1022, math.inf),
    "float8_e4m3fn": DType(1, "FP8_E4M3", 2.0**-4, 2.0**-6, 448.0),
    "float8_e5m2": DType(1, "FP8_E5M2", 2.0**-3, 2.0**-14, 57344.0),
    "int64": DType(8, "INT64"),
    "int8": DType(1, "INT8"),
    "uint8": DType(1, "UINT8"),
    "bool": DType(1, "UINT8"),  # cuDNN's own booleans are bits
}

SPELLINGS = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float32", "fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3", "fp8_e4m3", "e4m3", "fp8", "float8"), "float8_e4m3fn"),
    **dict.fromkeys(("float8_e5m2", "fp8_e5m2", "e5m2"), "float8_e5m2"),
}

MOST_ELEMENTS = 2**40
ALIGNMENT = 16  # in bytes, of the first element of every tensor that a plan takes


def dtype_name(value: Any, argument: str = "dtype") -> str:
    # Python's float means float64 to NumPy and PyTorch, so it must not pass as the word "float".
    word = "float64" if value is float else value.__name__ if isinstance(value, type) else value
    return arguments.choice(argument, word, SPELLINGS)


def is_fp8(dtype: str) -> bool:
    return dtype.startswith("float8")


Role = Literal["data", "statistics", "lengths", "offsets", "pages", "seed", "scale", "number", "scalar", "opaque"]


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    role: Role = "data"
    limits: tuple[int, ...] = ()  # the largest value it may hold; for offsets, also the largest step
    is_slice: bool = False  # of a larger buffer, so that its gaps belong to others

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def nbytes(self) -> int:
        return self.span * self.itemsize

    def has_strides(self, strides: Sequence[float]) -> bool:
        """Whether these strides are its own. Those of dimensions of size 1 do not count."""
        return all(size == 1 or ours == theirs for size, ours, theirs in zip(self.shape, self.strides, strides))


def packed(
    name: str, shape: tuple[int, ...], dtype: str, order: Sequence[int] | None = None, role: Role = "data"
) -> Tensor:
    """A tensor with no gaps. `order` lists the dimensions from the outermost in memory to the innermost."""
    if math.prod(shape) > MOST_ELEMENTS:
        raise ArgumentError(f"{name} would have shape {shape}, which is over the limit of 2^40 elements")
    return Tensor(name, shape, packed_strides(shape, order or range(len(shape))), dtype, role)


def packed_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """The strides of such a tensor. The sizes may be symbols."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def channels_last_strides(shape: Sequence[Any], pitch: Any) -> tuple[Any, ...]:
    """Those of a tensor whose pixels are `pitch` elements apart. The sizes may be symbols."""
    return packed_strides((shape[0], pitch, *shape[2:]), [0, *range(2, len(shape)), 1])


def pitch_of(tensor: Tensor) -> int:
    """The elements from one pixel of a channels-last tensor to the next. Its channels, if it has only one pixel."""
    axes = (0, *range(2, len(tensor.shape)))
    return min((tensor.strides[axis] for axis in axes if tensor.shape[axis] > 1), default=tensor.shape[1])


def widest_vector(dtype: str, run: int) -> int:
    """How many elements can move as one, of a run of neighbours."""
    return math.gcd(ALIGNMENT // DTYPES[dtype].itemsize, run)


def scale_tensor(name: str) -> Tensor:
    return packed(name, (1,), "float32", role="scale")
