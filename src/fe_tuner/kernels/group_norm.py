"""A norm over matrices of rows x width, as `candidates/norms/tiling.py` describes. Its `kernels.py` sets it up.

With one part, `group_norm` does it all. Otherwise `norm_sums` adds up each part first, and for many parts
`norm_statistics` merges them. Sums are of float64, so that a large mean cancels exactly.

A tensor of data has a row for each thread, and a column for each element of its vector. A UNIT of a vector lies in one
group. A thread loads a batch of AT_ONCE rows at a time.

`matrix` is the rows, the rows of a part, the vectors in a row, the groups in a row, and the rows of a part's batches.
`block` is the threads that lie down a block, its groups, and the divisors by its lanes, by the units of a group, by
spans and by parts. GROUPS is a power of two that holds a block's groups, and TERMS one that holds the sums of each.
Where parts are merged, TERMS threads take each group.
"""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide
from .epilogue import read_coefficients, read_elements, write_outputs


@triton.jit
def _place(number: tl.tensor, matrix: tl.tuple, block: tl.tuple, THREADS: tl.constexpr) -> tl.tuple:
    """A block's sample, part and first group, and each thread's lane, vector, first row and rows to the part's end."""
    rest, span = divide(number, block[4])
    sample, part = divide(rest, block[5])
    slot, lane = divide(tl.arange(0, THREADS)[:, None], block[2])
    start = part * matrix[1]
    left = tl.where(slot < block[0], tl.minimum(matrix[1], matrix[0] - start) - slot, 0)
    first_group = sample.to(tl.int64) * matrix[3] + span * block[1]
    return sample, part, first_group, lane, span * block[2][0] + lane, start + slot, left


@triton.jit
def _offsets(place: tl.tuple, matrix: tl.tuple, done: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Those of each thread's vector, `done` rows after its first."""
    number = (place[0].to(tl.int64) * matrix[0] + place[5]) * matrix[2] + place[4]
    return (number + done.to(tl.int64) * matrix[2]) * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def _load_rows(
    x: tl.tensor,
    place: tl.tuple,
    matrix: tl.tuple,
    slots: tl.tensor,
    done: tl.tensor,
    VECTOR: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    rows, first = (), x + _offsets(place, matrix, done, VECTOR)  # type: tuple[tl.tuple, tl.tensor]
    for n in tl.static_range(AT_ONCE):
        rows += (tl.load(first + n * slots * matrix[2] * VECTOR, done + n * slots < place[6], 0.0),)
    return rows


@triton.jit
def _sums_of_threads(
    x: tl.tensor,
    place: tl.tuple,
    matrix: tl.tuple,
    slots: tl.tensor,
    VECTOR: tl.constexpr,
    UNIT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """The sums of values and of squares for each unit of each thread, and the first batch, which it reads last.

    Floats keep their digits by adding up distances from an origin, which moves to the mean after each batch.
    """
    SHAPE: tl.constexpr = (place[3].shape[0], VECTOR // UNIT, UNIT)
    origins = tl.zeros([SHAPE[0], SHAPE[1], 1], tl.float32)
    values, squares, count = origins, origins, tl.zeros([SHAPE[0], 1, 1], tl.float32)
    rows, done = (), matrix[4]  # type: tuple[tl.tuple, tl.tensor]
    for _ in tl.static_range(AT_ONCE):
        rows += (tl.zeros([SHAPE[0], VECTOR], x.dtype.element_ty),)
    tl.assume(done > 0)
    while done > 0:
        done -= AT_ONCE * slots
        rows = _load_rows(x, place, matrix, slots, done, VECTOR, AT_ONCE)
        for n in tl.static_range(AT_ONCE):
            row, exists = rows[n].to(tl.float32).reshape(SHAPE), (done + n * slots < place[6])[:, :, None]
            if n == 0:
                origins = tl.where(count == 0, tl.sum(row, 2, keep_dims=True) * (1 / UNIT), origins)
            distances = row - tl.where(exists, origins, 0.0)
            values += tl.sum(distances, 2, keep_dims=True)
            squares += tl.sum(distances * distances, 2, keep_dims=True)
            count = tl.where(exists, count + UNIT, count)
        means = origins + values * (1 / tl.maximum(count, 1.0))
        moved = means - origins
        squares += moved * (count * moved - 2 * values)
        values, origins = values - count * moved, means
    total = values.to(tl.float64) + count.to(tl.float64) * origins.to(tl.float64)
    return tl.join(total, squares.to(tl.float64) + origins.to(tl.float64) * (total + values.to(tl.float64))), rows


@triton.jit
def _by_group(sums: tl.tensor, block: tl.tuple, GROUPS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    """The totals of the threads' pairs of sums, as a pair for each group."""
    if GROUPS == 1:
        totals = tl.sum(sums.reshape(sums.numel // 2, 2), 0)
    else:
        term, column = tl.arange(0, TERMS)[:, None], tl.arange(0, 2 * GROUPS)[None, :]
        slot, unit = divide(term, block[3])
        exists = (column < 2 * block[1]) & (slot < block[0])
        places = tl.where(exists, ((slot * block[1] + column // 2) * block[3][0] + unit) * 2 + column % 2, 0)
        terms = tl.gather(sums.reshape(sums.numel), places.reshape(places.numel), 0).reshape(places.shape)
        totals = tl.sum(tl.where(exists, terms, 0.0), 0).reshape(GROUPS, 2)
    return totals


@triton.jit
def merged(
    sums: tl.tensor,
    first_group: tl.tensor,
    groups: tl.tensor,
    parts: tl.tensor,
    GROUPS: tl.constexpr,
    TEAM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """The totals over all parts, as a pair for each group. TEAM neighbouring threads add up a group's."""
    number = tl.arange(0, GROUPS * TEAM)[:, None]
    group, part = number // TEAM, number % TEAM
    sums += ((first_group + group) * parts + part) * 2 + tl.arange(0, 2)[None, :]
    totals, done, left = tl.zeros([GROUPS * TEAM, 2], tl.float64), parts * 0, tl.where(group < groups, parts - part, 0)
    while done < parts:
        loaded = ()  # type: tl.tuple
        for n in tl.static_range(AT_ONCE):
            loaded += (tl.load(sums + (done + n * TEAM) * 2, done + n * TEAM < left, 0.0),)
        for n in tl.static_range(AT_ONCE):
            totals += loaded[n]
        done += AT_ONCE * TEAM
    return tl.sum(totals.reshape(GROUPS, TEAM, 2), 1)


@triton.jit
def _statistics(totals: tl.tensor, numbers: tl.tuple) -> tl.tensor:
    """The bits of each mean and its inverse deviation. `numbers` has those of 1 / a group's size and epsilon."""
    values, squares = tl.split(totals)
    share = numbers[0].to(tl.float64, bitcast=True)
    mean = values * share
    variance = (squares * share - mean * mean).to(tl.float32)
    inverse_deviation = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + numbers[1].to(tl.float32, bitcast=True))
    return _paired(mean.to(tl.float32), inverse_deviation)


@triton.jit
def _paired(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return high.to(tl.uint32, bitcast=True).to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _store_pairs(statistics: tl.tuple, group: tl.tensor, both: tl.tensor, wanted: tl.tensor) -> None:
    """`statistics` are one tensor of pairs, or the means and the inverse deviations."""
    if len(statistics) == 1:
        tl.store(statistics[0] + group, both, wanted)
    else:
        for half in tl.static_range(2):
            tl.store(statistics[half] + group, (both >> 32 * half).to(tl.uint32).to(tl.float32, bitcast=True), wanted)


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
    AT_ONCE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    place, group = _place(tl.program_id(0), matrix, block, THREADS), tl.arange(0, GROUPS)[:, None]
    await_previous_kernel(STARTS_EARLY)
    totals = _by_group(_sums_of_threads(x, place, matrix, block[0], VECTOR, UNIT, AT_ONCE)[0], block, GROUPS, TERMS)
    at = ((place[2] + group) * block[5][0] + place[1]) * 2 + tl.arange(0, 2)[None, :]
    tl.store(sums + at, totals.reshape(GROUPS, 2), group < block[1])


@triton.jit
def norm_statistics(
    sums: tl.tensor, statistics: tl.tuple, parts: tl.tensor, numbers: tl.tuple, STARTS_EARLY: tl.constexpr
) -> None:
    """A warp for each group."""
    group = tl.program_id(0).to(tl.int64)
    await_previous_kernel(STARTS_EARLY)
    both = _statistics(merged(sums, group, 1, parts, 1, 32, 16), numbers)
    _store_pairs(statistics, group + tl.arange(0, 1), both, None)


@triton.jit
def _for_elements(bits: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The floats in the low bits, from one for each unit to one for each element."""
    floats = bits.to(tl.uint32).to(tl.float32, bitcast=True)
    if len(bits.shape):
        THREADS: tl.constexpr = bits.shape[0]
        UNITS: tl.constexpr = bits.shape[1]
        floats = floats[:, :, None].broadcast_to(THREADS, UNITS, VECTOR // UNITS).reshape(THREADS, VECTOR)
    return floats


@triton.jit
def _of_channels(
    affine: tl.tuple, tensors: tl.tuple, sample_start: tl.tensor, channel: tl.tensor, KINDS: tl.constexpr
) -> tl.tuple:
    """The weights, the biases and the epilogue's coefficients."""
    if affine is None:
        weight, bias = tl.cast(1.0, tl.float32), tl.cast(0.0, tl.float32)
    else:
        weight, bias = tl.load(affine[0] + channel), tl.load(affine[1] + channel)
    return weight, bias, read_coefficients(tensors, sample_start, channel, KINDS)


@triton.jit
def _of_rows(
    affine: tl.tuple,
    tensors: tl.tuple,
    place: tl.tuple,
    slots: tl.tensor,
    done: tl.tensor,
    channels_first: tl.tuple,
    KINDS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """What `_of_channels` gives for each row of a batch, where a row lies in one channel."""
    channels, groups, channel_rows = channels_first
    group, found = divide(place[0], groups)[1], ()  # type: tuple[tl.tensor, tl.tuple]
    for n in tl.static_range(AT_ONCE):
        channel = group * channels + tl.minimum(divide(place[5] + done + n * slots, channel_rows)[0], channels - 1)
        found += (_of_channels(affine, tensors, (place[0] - group).to(tl.int64) * channels, channel, KINDS),)
    return found


@triton.jit
def _normalize(
    rows: tl.tuple,
    of_rows: tl.tuple,
    statistics: tl.tuple,
    tensors: tl.tuple,
    place: tl.tuple,
    matrix: tl.tuple,
    slots: tl.tensor,
    done: tl.tensor,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """Finishes a batch of rows."""
    VECTOR: tl.constexpr = rows[0].shape[1]
    first, fetched = _offsets(place, matrix, done, VECTOR), ()  # type: tuple[tl.tensor, tl.tuple]
    for n in tl.static_range(len(rows)):
        at, exists = first + n * slots * matrix[2] * VECTOR, done + n * slots < place[6]
        fetched += ((read_elements(of_rows[n][2], tensors, at, exists, KINDS), at, exists),)
    for n in tl.static_range(len(rows)):
        if n == 0 or done + n * slots < matrix[1]:
            factor, shift = statistics[1] * of_rows[n][0].to(tl.float32), of_rows[n][1].to(tl.float32)
            y = (rows[n].to(tl.float32) - statistics[0]) * factor + shift
            write_outputs(y, fetched[n][0], tensors, fetched[n][1], fetched[n][2], COMPUTE)


@triton.jit
def group_norm(
    x: tl.tensor,
    affine: tl.tuple,
    sums: tl.tensor,
    statistics: tl.tuple,
    tensors: tl.tuple,
    saved: tl.tuple,
    matrix: tl.tuple,
    block: tl.tuple,
    numbers: tl.tuple,
    channels_first: tl.tuple,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    UNIT: tl.constexpr,
    GROUPS: tl.constexpr,
    TERMS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """It takes the `statistics`, or else the parts' `sums`, or else adds up `x` itself. They may be `saved`.

    It asks for its first rows and their coefficients before it waits for any of those.
    `channels_first` has a group's channels, and the divisors by the groups and by the rows of a channel.
    """
    UNITS: tl.constexpr = VECTOR // UNIT
    # Backwards, since the last parts are still in the cache.
    place, done = _place(tl.num_programs(0) - 1 - tl.program_id(0), matrix, block, THREADS), matrix[1] * 0
    own_groups = divide(place[3] * UNITS + tl.arange(0, UNITS)[None, :], block[3])[0]
    await_previous_kernel(STARTS_EARLY)
    if channels_first is None:
        channel = place[4] * VECTOR + tl.arange(0, VECTOR)[None, :]
        of_rows = (_of_channels(affine, tensors, place[0].to(tl.int64) * matrix[2] * VECTOR, channel, KINDS),) * AT_ONCE
    else:
        of_rows = _of_rows(affine, tensors, place, block[0], done, channels_first, KINDS, AT_ONCE)
    if sums is None and statistics is None:
        of_threads, rows = _sums_of_threads(x, place, matrix, block[0], VECTOR, UNIT, AT_ONCE)
        both = _statistics(_by_group(of_threads, block, GROUPS, TERMS), numbers)
    else:
        rows = _load_rows(x, place, matrix, block[0], done, VECTOR, AT_ONCE)
    if sums is not None:
        both = _statistics(merged(sums, place[2], block[1], block[5][0], GROUPS, TERMS, 4), numbers)
    if statistics is not None:
        both = tl.load(statistics[0] + place[2] + own_groups)
        if len(statistics) == 2:
            both = _paired(both, tl.load(statistics[1] + place[2] + own_groups))
    elif GROUPS > 1:
        both = tl.gather(both, own_groups.reshape(THREADS * UNITS), 0).reshape(THREADS, UNITS)
    own = _for_elements(both, VECTOR), _for_elements(both >> 32, VECTOR)
    if saved is not None:
        _store_pairs(saved, place[2] + own_groups, both, (place[5] == 0) & (own_groups < block[1]))

    # The first batch is apart, since rows that went round the loop would be shuffled between registers.
    _normalize(rows, of_rows, own, tensors, place, matrix, block[0], done, KINDS, COMPUTE)
    done += AT_ONCE * block[0]
    while done < matrix[1]:
        later = _load_rows(x, place, matrix, block[0], done, VECTOR, AT_ONCE)
        of_later = (
            of_rows
            if channels_first is None
            else _of_rows(affine, tensors, place, block[0], done, channels_first, KINDS, AT_ONCE)
        )
        _normalize(later, of_later, own, tensors, place, matrix, block[0], done, KINDS, COMPUTE)
        done += AT_ONCE * block[0]
