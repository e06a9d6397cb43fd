"""A group norm over matrices of rows x width, as `candidates/norms/tiling.py` describes. Its `port.py` sets it up.

With one part, `group_norm` does it all. Otherwise `norm_sums` adds up each part first, and for many parts
`norm_statistics` merges them. Sums are of float64, so that a large mean cancels exactly.

A tensor of data has a row for each thread, and a column for each element of its vector. A UNIT of a vector lies in one
group. `matrix` is the rows, the rows of a part, the vectors in a row, and the groups in a row. `block` is the threads
that lie down a block, its groups, and the divisors by its lanes, by the units of a group, by spans and by parts.
GROUPS and TERMS are powers of two that hold a block's groups, and the sums of each.
"""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide
from .epilogue import finish, read_coefficients, read_elements, write_outputs

_AT_ONCE = tl.constexpr(4)  # loads that a thread has in flight


@triton.jit
def _place(number: tl.tensor, matrix: tl.tuple, block: tl.tuple, THREADS: tl.constexpr) -> tl.tuple:
    """A block's sample, part and first group, and each thread's lane, vector, first row and end."""
    rest, span = divide(number, block[4])
    sample, part = divide(rest, block[5])
    slot, lane = divide(tl.arange(0, THREADS)[:, None], block[2])
    start = part * matrix[1]
    end = tl.where(slot < block[0], tl.minimum(start + matrix[1], matrix[0]), 0)
    first_group = sample.to(tl.int64) * matrix[3] + span * block[1]
    return sample, part, first_group, lane, span * block[2][0] + lane, start + slot, end


@triton.jit
def _first_offsets(place: tl.tuple, matrix: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    number = (place[0].to(tl.int64) * matrix[0] + place[5]) * matrix[2] + place[4]
    return number * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def _load_rows(x: tl.tensor, step: tl.tensor, left: tl.tensor, slots: tl.tensor) -> tl.tuple:
    rows = ()  # type: tl.tuple
    for n in tl.static_range(_AT_ONCE):
        rows += (tl.load(x + n * step, n * slots < left),)
    return rows


@triton.jit
def _sums_of_threads(
    x: tl.tensor, place: tl.tuple, matrix: tl.tuple, slots: tl.tensor, VECTOR: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """The sums of values and of squares, for each unit of each thread.

    Floats keep their digits by adding up distances from an origin, which moves to the mean after each batch.
    """
    SHAPE: tl.constexpr = (place[3].shape[0], VECTOR // UNIT, UNIT)
    origins = tl.zeros([SHAPE[0], SHAPE[1], 1], tl.float32)
    values, squares, count = origins, origins, tl.zeros([SHAPE[0], 1, 1], tl.float32)
    x += _first_offsets(place, matrix, VECTOR)
    step, done = slots * matrix[2] * VECTOR, matrix[1] * 0
    while done < matrix[1]:
        left = place[6] - place[5] - done
        rows = _load_rows(x + done.to(tl.int64) * matrix[2] * VECTOR, step, left, slots)
        for n in tl.static_range(_AT_ONCE):
            row, exists = rows[n].to(tl.float32).reshape(SHAPE), (n * slots < left)[:, :, None]
            if n == 0:
                origins = tl.where(exists & (done == 0), tl.sum(row, 2, keep_dims=True) * (1 / UNIT), origins)
            distances = row - origins
            values = tl.where(exists, values + tl.sum(distances, 2, keep_dims=True), values)
            squares = tl.where(exists, squares + tl.sum(distances * distances, 2, keep_dims=True), squares)
            count = tl.where(exists, count + UNIT, count)
        means = origins + values * (1 / tl.maximum(count, 1.0))
        moved = means - origins
        squares += moved * (count * moved - 2 * values)
        values, origins = values - count * moved, means
        done += _AT_ONCE * slots
    total = values.to(tl.float64) + count.to(tl.float64) * origins.to(tl.float64)
    return tl.join(total, squares.to(tl.float64) + origins.to(tl.float64) * (total + values.to(tl.float64)))


@triton.jit
def _by_group(sums: tl.tensor, block: tl.tuple, GROUPS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    """The totals of the threads' pairs of sums, as one row with a pair for each of a block's groups."""
    term, column = tl.arange(0, TERMS)[:, None], tl.arange(0, 2 * GROUPS)[None, :]
    slot, unit = divide(term, block[3])
    exists = (column < 2 * block[1]) & (slot < block[0])
    places = tl.where(exists, ((slot * block[1] + column // 2) * block[3][0] + unit) * 2 + column % 2, 0)
    terms = tl.gather(sums.reshape(sums.numel), places.reshape(places.numel), 0).reshape(places.shape)
    return tl.sum(tl.where(exists, terms, 0.0), 0)


@triton.jit
def _merged(
    sums: tl.tensor,
    first_group: tl.tensor,
    groups: tl.tensor,
    parts: tl.tensor,
    GROUPS: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """The totals over all parts, as one row with a pair for each group."""
    column = tl.arange(0, 2 * GROUPS)[None, :]
    totals, first = tl.zeros([TERMS, 2 * GROUPS], tl.float64), parts * 0
    while first < parts:
        part = first + tl.arange(0, TERMS)[:, None]
        at = ((first_group + column // 2) * parts + part) * 2 + column % 2
        totals += tl.load(sums + at, (column // 2 < groups) & (part < parts), 0.0)
        first += TERMS
    return tl.sum(totals, 0)


@triton.jit
def _statistics(totals: tl.tensor, numbers: tl.tuple) -> tl.tuple:
    """The means and inverse deviations. `numbers` has the bits of one over a group's size, and those of epsilon."""
    values, squares = tl.split(totals.reshape(totals.numel // 2, 2))
    share = numbers[0].to(tl.float64, bitcast=True)
    mean = values * share
    variance = (squares * share - mean * mean).to(tl.float32)
    variance = tl.where(variance < 0, 0.0, variance) + numbers[1].to(tl.float32, bitcast=True)
    return mean.to(tl.float32), tl.div_rn(tl.full(variance.shape, 1.0, tl.float32), tl.sqrt_rn(variance))


@triton.jit
def norm_sums(
    x: tl.tensor,
    sums: tl.tensor,
    matrix: tl.tuple,
    block: tl.tuple,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    UNIT: tl.constexpr,
    GROUPS: tl.constexpr,
    TERMS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    place, column = _place(tl.program_id(0), matrix, block, THREADS), tl.arange(0, 2 * GROUPS)
    await_previous_kernel(STARTS_EARLY)
    totals = _by_group(_sums_of_threads(x, place, matrix, block[0], VECTOR, UNIT), block, GROUPS, TERMS)
    tl.store(sums + ((place[2] + column // 2) * block[5][0] + place[1]) * 2 + column % 2, totals, column < 2 * block[1])


@triton.jit
def norm_statistics(
    sums: tl.tensor,
    statistics: tl.tensor,
    parts: tl.tensor,
    numbers: tl.tuple,
    TERMS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block for each group."""
    group = tl.program_id(0).to(tl.int64)
    await_previous_kernel(STARTS_EARLY)
    mean, inverse_deviation = _statistics(_merged(sums, group, 1, parts, 1, TERMS), numbers)
    tl.store(statistics + group * 2 + tl.arange(0, 2)[None, :], tl.join(mean, inverse_deviation))


@triton.jit
def _for_elements(of_units: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    THREADS: tl.constexpr = of_units.shape[0]
    UNITS: tl.constexpr = of_units.shape[1]
    return of_units[:, :, None].broadcast_to(THREADS, UNITS, VECTOR // UNITS).reshape(THREADS, VECTOR)


@triton.jit
def _factors_and_shifts(inverse_deviation: tl.tensor, affine: tl.tuple, channel: tl.tensor) -> tl.tuple:
    factor, shift = inverse_deviation, tl.zeros(channel.shape, tl.float32)
    if affine is not None:
        factor *= tl.load(affine[0] + channel).to(tl.float32)
        shift = tl.load(affine[1] + channel).to(tl.float32)
    return factor, shift


@triton.jit
def group_norm(
    x: tl.tensor,
    affine: tl.tuple,
    sums: tl.tensor,
    statistics: tl.tensor,
    tensors: tl.tuple,
    matrix: tl.tuple,
    block: tl.tuple,
    numbers: tl.tuple,
    channels_first: tl.tuple,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    UNIT: tl.constexpr,
    GROUPS: tl.constexpr,
    TERMS: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """It takes the `statistics`, or else the parts' `sums`, or else reads `x` twice.

    `channels_first` has a group's channels, and the divisors by the groups and by the rows of a channel.
    """
    UNITS: tl.constexpr = VECTOR // UNIT
    # Backwards, since the last rows are still in the cache.
    place, group = _place(tl.num_programs(0) - 1 - tl.program_id(0), matrix, block, THREADS), tl.arange(0, GROUPS)
    own_groups = divide(place[3] * UNITS + tl.arange(0, UNITS)[None, :], block[3])[0]
    await_previous_kernel(STARTS_EARLY)
    if statistics is not None:
        mean = tl.load(statistics + (place[2] + group) * 2, group < block[1])
        inverse_deviation = tl.load(statistics + (place[2] + group) * 2 + 1, group < block[1])
    else:
        if sums is not None:
            totals = _merged(sums, place[2], block[1], block[5][0], GROUPS, TERMS)
        else:
            totals = _by_group(_sums_of_threads(x, place, matrix, block[0], VECTOR, UNIT), block, GROUPS, TERMS)
        mean, inverse_deviation = _statistics(totals, numbers)
    own_groups = own_groups.reshape(THREADS * UNITS)
    mean = _for_elements(tl.gather(mean, own_groups, 0).reshape(THREADS, UNITS), VECTOR)
    inverse_deviation = _for_elements(tl.gather(inverse_deviation, own_groups, 0).reshape(THREADS, UNITS), VECTOR)
    if channels_first is None:
        channel = place[4] * VECTOR + tl.arange(0, VECTOR)[None, :]
        factor, shift = _factors_and_shifts(inverse_deviation, affine, channel)
        coefficients = read_coefficients(tensors, place[0].to(tl.int64) * matrix[2] * VECTOR, channel, KINDS)
    else:
        own_group = divide(place[0], channels_first[1])[1]
        sample_start = (place[0] - own_group).to(tl.int64) * channels_first[0]
    first, step, done = _first_offsets(place, matrix, VECTOR), block[0] * matrix[2] * VECTOR, matrix[1] * 0
    while done < matrix[1]:
        start, left = first + done.to(tl.int64) * matrix[2] * VECTOR, place[6] - place[5] - done
        rows = _load_rows(x + start, step, left, block[0])
        for n in tl.static_range(_AT_ONCE):
            centred, at, exists = rows[n].to(tl.float32) - mean, start + n * step, n * block[0] < left
            if channels_first is None:
                operands = read_elements(coefficients, tensors, at, exists, KINDS)
                write_outputs(centred * factor + shift, operands, tensors, at, exists, COMPUTE)
            else:
                row = tl.where(exists, place[5] + done + n * block[0], 0)
                own = own_group * channels_first[0] + divide(row, channels_first[2])[0]
                scale, bias = _factors_and_shifts(inverse_deviation, affine, own)
                finish(centred * scale + bias, tensors, at, sample_start, own, exists, KINDS, COMPUTE)
        done += _AT_ONCE * block[0]
