"""What the kernels share."""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def await_previous_kernel(STARTS_EARLY: tl.constexpr) -> None:
    """Call it before touching memory. The next kernel may then start early in turn."""
    if STARTS_EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values.to(tl.float32)) < float("inf")


@triton.jit
def divide(numbers: tl.tensor, by: tl.tuple) -> tl.tuple:
    """The quotients and remainders of numbers that are not negative. `triton_kernel.divisor` gives `by`."""
    if (numbers.dtype == tl.int64) | (by[0].dtype == tl.int64):
        quotients = numbers // by[0]
    else:
        # Triton follows runs of equal numbers through this product, and so keeps loads whole. `umulhi` hides them.
        quotients = (numbers.to(tl.uint32).to(tl.uint64) * by[1].to(tl.uint32) >> by[2].to(tl.uint32)).to(tl.int32)
    return quotients, numbers - quotients * by[0]


@triton.jit
def slab_channels(slab: tl.tensor, vectors: tl.tensor, VECTOR: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The channel of each of a slab's columns, in a row of so many vectors, and whether the column exists."""
    column = slab * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel = tl.minimum(column // VECTOR, vectors - 1) * VECTOR + column % VECTOR
    return tl.max_contiguous(tl.multiple_of(channel, [1, VECTOR]), [1, VECTOR]), column < vectors * VECTOR


@triton.jit
def is_within(numbers: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= numbers < size, in one comparison."""
    return (numbers.to(tl.uint64) if numbers.dtype == tl.int64 else numbers.to(tl.uint32)) < size


@triton.constexpr_function
def item(constant: Any, *path: int) -> Any:
    """constant[path[0]][path[1]] and so on. Triton's own indexing fails where it meets a tuple of tuples."""
    for place in path:
        constant = constant[place]
    return constant
