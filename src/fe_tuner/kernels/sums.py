"""Adds up each channel of a result tile by tile, while a kernel has the tiles in its registers.

`DEALT(values, COLUMNS)` gives a tile three dimensions: the rows that are added up at once, those that stay apart
until the end, and the channels. So a thread can keep to its own rows. `is_row` says which rows exist.

`TERMS` computes one or two terms. If it is None, the pair is a running mean and the sum of the squared distances from
that, which keep their digits when the mean is large.
"""

import triton
import triton.language as tl

from .epilogue import computed


@triton.jit
def _over_rows(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def _counted(exists: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(exists.to(tl.float32), 2), 0)


@triton.jit
def no_sums(zeros: tl.tensor, is_row: tl.tensor, DEALT: tl.constexpr) -> tl.tuple:
    """The sums before the first tile, and the rows in them. The arguments are only like a tile's."""
    nothing = _over_rows(DEALT(zeros, zeros.shape[1]))
    return nothing, nothing, _counted(DEALT(is_row, zeros.shape[1])) * 0.0


@triton.jit
def with_tile(
    sums: tl.tuple, y: tl.tensor, operands: tl.tuple, is_row: tl.tensor, DEALT: tl.constexpr, TERMS: tl.constexpr
) -> tl.tuple:
    COLUMNS: tl.constexpr = y.shape[1]
    first, second, before = sums
    exists, y, count = DEALT(is_row, COLUMNS), y.to(tl.float32), before
    if TERMS is None:
        count, values = before + _counted(exists), DEALT(y, COLUMNS)
        step = _over_rows(tl.where(exists, values - first, 0.0)) * (1 / tl.maximum(count, 1.0))[None, :][:, :, None]
        first += step
        distances = tl.where(exists, values - first, 0.0)
        second += _over_rows(distances * distances) + before[None, :][:, :, None] * step * step
    else:
        terms = computed(y, operands, TERMS)
        first += _over_rows(tl.where(exists, DEALT(terms[0], COLUMNS), 0.0))
        if len(terms) > 1:
            second += _over_rows(tl.where(exists, DEALT(terms[1], COLUMNS), 0.0))
    return first, second, count


@triton.jit
def store_part(
    sums: tl.tuple, partials: tl.tensor, channel: tl.tensor, wanted: tl.tensor, part: tl.tuple, TERMS: tl.constexpr
) -> None:
    """Writes a pair for each channel: the sums, or those of the values and of their squares.

    `part` is its number, and how many there are.
    """
    first, second, counts = sums
    if TERMS is None:
        own, count = counts[None, :][:, :, None], tl.sum(counts, 0)
        mean = tl.sum(first * own, 1, keep_dims=True) * (1 / tl.maximum(count, 1.0))
        squares = tl.sum(tl.sum(second + own * (first - mean) * (first - mean), 1), 0).to(tl.float64)
        wide = tl.sum(tl.sum(mean, 1), 0).to(tl.float64)
        pair = wide * count.to(tl.float64), squares + wide * wide * count.to(tl.float64)
    else:
        pair = tl.sum(tl.sum(first, 1), 0).to(tl.float64), tl.sum(tl.sum(second, 1), 0).to(tl.float64)
    for half in tl.static_range(2):
        tl.store(partials + ((channel.to(tl.int64) * part[1] + part[0]) * 2 + half), pair[half], wanted)
