"""The sums for each channel of a product that has not made them itself. `ops/summed/kernels.py` sets it up."""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide, slab_channels
from .epilogue import read_coefficients, read_elements, write_outputs
from .group_norm import merged
from .sums import no_sums, store_part, with_tile


@triton.jit
def _in_fours(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return values.reshape(4, values.shape[0] // 4, values.shape[1])


@triton.jit
def _in_twos(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return values.reshape(2, values.shape[0] // 2, values.shape[1])


@triton.jit
def channel_sums(
    tensors: tl.tuple,
    partials: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    slabs: tl.tuple,
    parts: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    TERMS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block takes COLUMNS channels in every `parts`th tile of ROWS rows, of which a thread has AT_ONCE.

    With COMPUTE, the first output holds the bare product, and is finished in place.
    """
    DEALT: tl.constexpr = _in_fours if AT_ONCE == 4 else _in_twos
    part, slab = divide(tl.program_id(0), slabs)
    channel, is_channel = slab_channels(slab, vectors, VECTOR, COLUMNS)
    start, down = part.to(rows.dtype) * ROWS, tl.arange(0, ROWS)[:, None]
    sums = no_sums(tl.zeros([ROWS, COLUMNS], tl.float32), down < 0, DEALT)
    await_previous_kernel(STARTS_EARLY)
    coefficients = read_coefficients(tensors, 0, channel, KINDS)
    while start < rows:
        is_row = start + down < rows
        at, wanted = (start + down) * vectors * VECTOR + channel, is_row & is_channel
        y, operands = tl.load(tensors[len(KINDS)] + at, wanted), read_elements(coefficients, tensors, at, wanted, KINDS)
        if COMPUTE is not None:
            y = write_outputs(y.to(tl.float32), operands, tensors, at, wanted, COMPUTE)
        sums = with_tile(sums, y, operands, is_row, DEALT, TERMS)
        start += parts * ROWS
    own = slab * COLUMNS + tl.arange(0, COLUMNS)
    store_part(sums, partials, own, own < vectors * VECTOR, (part, parts), TERMS)


@triton.jit
def total_sums(partials: tl.tensor, totals: tl.tuple, parts: tl.tensor, STARTS_EARLY: tl.constexpr) -> None:
    """A warp for each channel. Each pair of `totals` has its own channels in `partials`."""
    channel = tl.program_id(0).to(tl.int64)
    await_previous_kernel(STARTS_EARLY)
    found = ()  # type: tl.tuple
    for pair in tl.static_range((len(totals) + 1) // 2):
        first, second = tl.split(merged(partials, pair * tl.num_programs(0) + channel, 1, parts, 1, 32, 16))
        found += (first, second)
    for place in tl.static_range(len(totals)):
        tl.store(totals[place] + channel + tl.arange(0, 1), found[place])
