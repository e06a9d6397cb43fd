"""A norm's backward pass over channels-last tensors. `candidates/norms/backward.py` sets it up.

`gradient_sums` adds up two sums for each channel in each part of a sample's rows, `gradient_totals` merges them, and
`norm_gradient` writes dx. Where one block has all of its groups, `norm_gradient` does all three.

A block takes COLUMNS channels, and loads AT_ONCE tiles of ROWS rows before it uses any. `matrix` is a sample's rows,
those of a part, and the vectors in a row. `divisors` are by the blocks in a row, the parts, the channels of a
group and the rows of an image. `operands` start with dy.
"""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide, slab_channels
from .epilogue import computed, read_coefficients, read_elements


@triton.jit
def _place(
    number: tl.tensor, matrix: tl.tuple, divisors: tl.tuple, VECTOR: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A block's sample and part, its first row and its rows, and each column's channel and whether that exists."""
    rest, slab = divide(number, divisors[0])
    sample, part = divide(rest, divisors[1])
    channel, exists = slab_channels(slab, matrix[2], VECTOR, COLUMNS)
    start = part * matrix[1]
    first_row, rows = sample.to(tl.int64) * matrix[0] + start, tl.minimum(matrix[1], matrix[0] - start)
    return sample, part, first_row, rows, channel, exists


@triton.jit
def _of_channels(
    statistics: tl.tuple, affine: tl.tuple, place: tl.tuple, channels: tl.tensor, divisors: tl.tuple
) -> tl.tuple:
    """Each column's group among all samples', its mean and rstd, that times the weight, and the bias."""
    group = place[0].to(tl.int64) * divide(channels, divisors[2])[0] + divide(place[4], divisors[2])[0]
    mean, rstd = tl.load(statistics[0] + group), tl.load(statistics[1] + group)
    factor, bias = rstd, tl.cast(0.0, tl.float32)
    if affine is not None:
        factor, bias = rstd * tl.load(affine[0] + place[4]).to(tl.float32), tl.load(affine[1] + place[4]).to(tl.float32)
    return group, mean, rstd, factor, bias


@triton.jit
def _load_tiles(
    x: tl.tensor,
    operands: tl.tuple,
    residual: tl.tensor,
    place: tl.tuple,
    done: tl.tensor,
    channels: tl.tensor,
    divisors: tl.tuple,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    KINDS: tl.constexpr,
) -> tl.tuple:
    """For each tile: its offsets, which of those exist, x, the gradient's operands, and the residual."""
    tiles = ()  # type: tl.tuple
    for n in tl.static_range(AT_ONCE):
        row = done + n * ROWS + tl.arange(0, ROWS)[:, None]
        at, exists = place[2] * channels + (row * channels + place[4]), (row < place[3]) & place[5]
        image = divide((place[2] + tl.minimum(row, place[3] - 1)).to(divisors[3][0].dtype), divisors[3])[0]
        coefficients = read_coefficients(operands, image.to(tl.int64) * channels, place[4], KINDS)
        added = tl.cast(0.0, tl.float32) if residual is None else tl.load(residual + at, exists)
        tiles += (
            (at, exists, tl.load(x + at, exists), read_elements(coefficients, operands, at, exists, KINDS), added),
        )
    return tiles


@triton.jit
def _gradient(tile: tl.tuple, own: tl.tuple, COMPUTE: tl.constexpr) -> tl.tuple:
    """x less its mean, and the gradient of the norm's result."""
    centred = tile[2].to(tl.float32) - own[1]
    return centred, computed(centred * own[3] + own[4], tile[3], COMPUTE)[0]


@triton.jit
def _sums(
    x: tl.tensor,
    operands: tl.tuple,
    kept: tl.tensor,
    place: tl.tuple,
    own: tl.tuple,
    channels: tl.tensor,
    divisors: tl.tuple,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """For each column, the sum of the gradient times the normalized x, and of the gradient. It may write that too."""
    products = tl.zeros([ROWS, place[4].shape[1]], tl.float32)
    values, done = products, place[3] * 0
    while done < place[3]:
        tiles = _load_tiles(x, operands, None, place, done, channels, divisors, ROWS, AT_ONCE, KINDS)
        for n in tl.static_range(AT_ONCE):
            centred, gradient = _gradient(tiles[n], own, COMPUTE)
            if kept is not None:
                tl.store(kept + tiles[n][0], gradient, tiles[n][1])
            products += tl.where(tiles[n][1], gradient * centred, 0.0)
            values += tl.where(tiles[n][1], gradient, 0.0)
        done += AT_ONCE * ROWS
    return tl.sum(products, 0, keep_dims=True) * own[2], tl.sum(values, 0, keep_dims=True)


@triton.jit
def gradient_sums(
    x: tl.tensor,
    statistics: tl.tuple,
    affine: tl.tuple,
    operands: tl.tuple,
    kept: tl.tensor,
    sums: tl.tensor,
    matrix: tl.tuple,
    divisors: tl.tuple,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """`sums` is (samples, channels, parts, 2). It goes backwards, since the last rows of dy are still in the cache."""
    place, channels = (
        _place(tl.num_programs(0) - 1 - tl.program_id(0), matrix, divisors, VECTOR, COLUMNS),
        matrix[2] * VECTOR,
    )
    await_previous_kernel(STARTS_EARLY)
    own = _of_channels(statistics, affine, place, channels, divisors)
    both = tl.join(*_sums(x, operands, kept, place, own, channels, divisors, ROWS, AT_ONCE, KINDS, COMPUTE))
    pair = (place[0].to(tl.int64) * channels + place[4]) * divisors[1][0] + place[1]
    tl.store(sums + pair[:, :, None] * 2 + tl.arange(0, 2)[None, None, :], both, place[5][:, :, None])


@triton.jit
def _merged(
    sums: tl.tensor, weights: tl.tensor, runs: tl.tensor, step: tl.tensor, parts: tl.tuple, TERMS: tl.constexpr
) -> tl.tensor:
    """The total of some runs of one pair for each part, `step` pairs apart. Each run may have a weight."""
    totals, done = tl.zeros([TERMS, 2], tl.float32), runs * 0
    while done < runs * parts[0]:
        run, part = divide(done + tl.arange(0, TERMS)[:, None], parts)
        terms = tl.load(sums + (run.to(tl.int64) * step + part) * 2 + tl.arange(0, 2)[None, :], run < runs, 0.0)
        totals += terms if weights is None else terms * tl.load(weights + run, run < runs, 0.0).to(tl.float32)
        done += TERMS
    return tl.sum(totals, 0)


@triton.jit
def gradient_totals(
    sums: tl.tensor,
    weight: tl.tensor,
    totals: tl.tensor,
    weight_gradients: tl.tuple,
    samples: tl.tensor,
    groups: tl.tuple,
    group_channels: tl.tensor,
    parts: tl.tuple,
    TERMS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block for each group of each sample, whose sums it weights. Then one for each channel's two gradients."""
    number, pair = tl.program_id(0), tl.arange(0, 2)
    channel = number - samples * groups[0]
    await_previous_kernel(STARTS_EARLY)
    if channel < 0:
        weights = None if weight is None else weight + divide(number, groups)[1] * group_channels
        first = sums + number.to(tl.int64) * group_channels * parts[0] * 2
        tl.store(
            totals + number.to(tl.int64) * 2 + pair, _merged(first, weights, group_channels, parts[0], parts, TERMS)
        )
    elif weight is not None:
        step = groups[0].to(tl.int64) * group_channels * parts[0]
        both = tl.split(_merged(sums + channel.to(tl.int64) * parts[0] * 2, None, samples, step, parts, TERMS))
        tl.store(weight_gradients[0] + channel, both[0])
        tl.store(weight_gradients[1] + channel, both[1])


@triton.jit
def norm_gradient(
    x: tl.tensor,
    statistics: tl.tuple,
    affine: tl.tuple,
    operands: tl.tuple,
    residual: tl.tensor,
    totals: tl.tensor,
    given: tl.tuple,
    weight_gradients: tl.tuple,
    kept: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    matrix: tl.tuple,
    divisors: tl.tuple,
    share: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """`share` has the bits of 1 / a group's size. With no `totals`, each channel is a group.

    Its two sums are then `given`, by a product whose last rows are still in the cache, or else there is one part.
    `partials` gets the sums of dx, with a part for each part of each sample.
    """
    number = tl.program_id(0) if given is None else tl.num_programs(0) - 1 - tl.program_id(0)
    place, channels = _place(number, matrix, divisors, VECTOR, COLUMNS), matrix[2] * VECTOR
    await_previous_kernel(STARTS_EARLY)
    own = _of_channels(statistics, affine, place, channels, divisors)
    if totals is None:
        if given is None:
            products, values = _sums(x, operands, None, place, own, channels, divisors, ROWS, AT_ONCE, KINDS, COMPUTE)
        else:
            products, values = tl.load(given[0] + place[4]), tl.load(given[1] + place[4])
        if weight_gradients is not None:
            tl.store(weight_gradients[0] + place[4], products, place[5])
            tl.store(weight_gradients[1] + place[4], values, place[5])
        scale = own[3] * share.to(tl.float32, bitcast=True)
    else:
        products, values = tl.load(totals + own[0] * 2), tl.load(totals + own[0] * 2 + 1)
        scale = own[2] * share.to(tl.float32, bitcast=True)
    slope, shift, done = products * scale * own[2], values * scale, place[3] * 0
    added = tl.zeros([ROWS, COLUMNS], tl.float32)
    while done < place[3]:
        tiles = _load_tiles(x, operands, residual, place, done, channels, divisors, ROWS, AT_ONCE, KINDS)
        for n in tl.static_range(AT_ONCE):
            centred, gradient = _gradient(tiles[n], own, COMPUTE)
            if kept is not None:
                tl.store(kept + tiles[n][0], gradient, tiles[n][1])
            result = gradient * own[3] - shift - centred * slope
            result = (result if residual is None else result + tiles[n][4].to(tl.float32)).to(dx.dtype.element_ty)
            tl.store(dx + tiles[n][0], result, tiles[n][1])
            if partials is not None:
                added += tl.where(tiles[n][1], result.to(tl.float32), 0.0)
        done += AT_ONCE * ROWS
    if partials is not None:
        pair = place[4].to(tl.int64) * divide(tl.num_programs(0), divisors[0])[0] + divide(number, divisors[0])[0]
        tl.store(partials + pair * 2, tl.sum(added, 0, keep_dims=True).to(tl.float64), place[5])
