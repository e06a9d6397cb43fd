"""Computes again, term by term, the outputs of a convolution that are not finite. `ops/conv/mending.py` sets it up."""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide, is_finite
from .epilogue import finish

_SEARCHED = tl.constexpr(256)  # outputs at a time, for the next one that is not finite


@triton.jit
def _sums(
    data: tl.tensor,
    weights: tl.tensor,
    place: tl.tuple,
    wanted: tl.tensor,
    members: tl.tensor,
    terms: tl.tuple,
    data_strides: tl.tuple,
    weight_strides: tl.tuple,
    axes: tl.tuple,
    TRANSPOSED: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """The sums of the outputs at `place`. Both sets of strides are for a row, a group, a member, and the four terms."""
    row, group, member = place[0], place[1] // members, place[1] % members
    data += (row * data_strides[0] + group * data_strides[1] + member * data_strides[2])[:, None]
    weights += (row * weight_strides[0] + group * weight_strides[1] + member * weight_strides[2])[:, None]
    sums, count = tl.zeros(wanted.shape, tl.float32), terms[0].to(tl.int64) * terms[1] * terms[2] * terms[3]
    start = count * 0
    while (start < count) & (tl.max((wanted & (sums == sums)).to(tl.int32)) > 0):  # NaN is final
        rest = start + tl.arange(0, TERMS)[None, :]
        exists = wanted[:, None] & (rest < count)
        is_inside, in_data, in_weights = exists, rest * 0, rest * 0
        for axis in tl.static_range(2, -1, -1):
            pixels, output_step, term_step, offset, stride = axes[axis]
            term, rest = rest % terms[1 + axis], rest // terms[1 + axis]
            pixel = place[2 + axis][:, None] * output_step + term.to(tl.int32) * term_step + offset
            is_inside &= pixel >= 0
            if TRANSPOSED:
                is_inside &= pixel % stride == 0
                pixel //= stride
            is_inside &= pixel < pixels
            in_data += pixel * data_strides[4 + axis]
            in_weights += term * weight_strides[4 + axis]
        # Padding is zeros, which meet the weights. A transposed convolution has no term there.
        first = tl.load(data + in_data + rest * data_strides[3], is_inside, 0.0)
        second = tl.load(weights + in_weights + rest * weight_strides[3], is_inside if TRANSPOSED else exists, 0.0)
        sums += tl.sum(first.to(tl.float32) * second.to(tl.float32), 1)
        start += TERMS
    return sums


@triton.jit
def _elements(numbers: tl.tensor, origin: tl.tuple, extents: tl.tuple, strides: tl.tuple) -> tl.tuple:
    """The offsets of a tile's elements, whose axes are in the order of memory, and which of them exist."""
    at = numbers * 0
    for axis in tl.static_range(4, -1, -1):
        at += (origin[axis] + numbers % extents[axis]) * strides[axis]
        numbers //= extents[axis]
    return at, numbers == 0


@triton.jit
def mend_nonfinite(
    data: tl.tensor,
    weights: tl.tensor,
    tensors: tl.tuple,
    tiling: tl.tuple,
    shape: tl.tuple,
    strides: tl.tuple,
    members: tl.tensor,
    terms: tl.tuple,
    data_strides: tl.tuple,
    weight_strides: tl.tuple,
    axes: tl.tuple,
    TRANSPOSED: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    SENTINELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TERMS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block reads the sentinels of one tile of the result. Only if one is not finite does it look at the others.

    `tiling` has the axes in the order of memory, each with its size and stride, a tile's extent, the distance between
    sentinels, the bits that number them, and the count of tiles as a divisor.
    """
    result, tile, rest = tensors[len(KINDS)], tl.program_id(0), tl.arange(0, SENTINELS)
    sentinels = tl.zeros([SENTINELS], tl.int64)
    origin, extents, steps = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for axis in tl.static_range(4, -1, -1):
        size, stride, extent, distance, bits, tiles = tiling[axis]
        tile, number = divide(tile, tiles)
        first = number * extent
        extent = tl.minimum(extent, size - first)
        sentinels += (first + tl.minimum((rest & ((1 << bits) - 1)) * distance, extent - 1)) * stride
        rest >>= bits
        origin, extents, steps = (first,) + origin, (extent,) + extents, (stride,) + steps  # noqa: RUF005
    await_previous_kernel(STARTS_EARLY)
    if tl.min(is_finite(tl.load(result + sentinels, rest == 0, 0.0)).to(tl.int32)) == 0:
        count = extents[0].to(tl.int64) * extents[1] * extents[2] * extents[3] * extents[4]
        start, ahead = count * 0, tl.arange(0, _SEARCHED)
        while start < count:
            found, exists = _elements(start + ahead, origin, extents, steps)
            skipped = tl.min(tl.where(is_finite(tl.load(result + found, exists, 0.0)), _SEARCHED, ahead))
            start += skipped
            if skipped < _SEARCHED:
                at, is_real = _elements(start + tl.arange(0, OUTPUTS), origin, extents, steps)
                wanted = ~is_finite(tl.load(result + at, is_real, 0.0))
                place = [(at // strides[axis] % shape[axis]).to(tl.int32) for axis in (0, 1, 2, 3, 4)]
                y = _sums(
                    data, weights, place, wanted, members, terms, data_strides, weight_strides, axes, TRANSPOSED, TERMS
                )
                tl.debug_barrier()  # several threads hold each output, and all must have seen it spoilt
                finish(y, tensors, at, place[0].to(tl.int64) * shape[1], place[1], wanted, KINDS, COMPUTE)
                start += OUTPUTS
