"""An expression over tensors of one shape that each have their own strides. `ops/framed/kernels.py` sets it up."""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide
from .epilogue import finish


@triton.jit
def _start(tensor: tl.tensor, place: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """The addresses of the vectors at `place`. A tensor with no strides does not vary by element, and stays."""
    if len(strides) > 0:
        offset = place[0] * strides[0]
        for axis in tl.static_range(1, len(strides)):
            offset += place[axis] * strides[axis]
        tensor += offset * VECTOR
    return tensor


@triton.jit
def starts_of(tensors: tl.tuple, place: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    starts = ()  # type: tl.tuple
    for n in tl.static_range(len(tensors)):
        starts += (_start(tensors[n], place, strides[n], VECTOR),)
    return starts


@triton.jit
def strided_pointwise(
    source: tl.tensor,
    tensors: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    source_strides: tl.tuple,
    strides: tl.tuple,
    CHANNEL_AXIS: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block takes ROWS vectors, and touches nothing in the gaps between them.

    The axes run from the innermost to the batch, and `sizes` has divisors for all but that. `count`, the strides and
    the first size are in vectors, from which Triton can tell that a vector moves at once.
    """
    number = tl.program_id(0).to(count.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    lane, wanted = tl.arange(0, VECTOR)[None, :], number < count
    sample = tl.where(wanted, number, 0)
    place = ()  # type: tl.tuple
    for axis in tl.static_range(len(sizes)):
        sample, coordinate = divide(sample, sizes[axis])
        place += (coordinate,)
    place += (sample,)
    starts = starts_of(tensors, place, strides, VECTOR)
    sample_start, channel = sample * sizes[CHANNEL_AXIS][0], place[CHANNEL_AXIS]
    if CHANNEL_AXIS == 0:
        sample_start, channel = sample_start * VECTOR, channel * VECTOR + lane
    await_previous_kernel(STARTS_EARLY)
    values = tl.load(_start(source, place, source_strides, VECTOR) + lane, wanted)
    finish(values.to(tl.float32), starts, lane, sample_start, channel, wanted, KINDS, COMPUTE)
