"""Both passes of a layer norm or an RMS norm, in which a block keeps whole rows in its registers.

A tile has ROWS rows of COLUMNS, which hold a row's `vectors`. `numbers` has the bits of 1 / its channels, and of
epsilon. `candidates/norms/rows.py` sets them up.
"""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide, slab_channels
from .epilogue import read_coefficients, read_elements, write_outputs


@triton.jit
def _channels(vectors: tl.tensor, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Each element's channel, and whether it exists. A single row of weights would go through shared memory."""
    channel, is_channel = slab_channels(0, vectors, VECTOR, COLUMNS)
    return channel.broadcast_to(ROWS, COLUMNS), is_channel


@triton.jit
def _mean(values: tl.tensor, numbers: tl.tuple) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True) * numbers[0].to(tl.float32, bitcast=True)


@triton.jit
def _normalized(x: tl.tensor, is_channel: tl.tensor, numbers: tl.tuple, RMS: tl.constexpr) -> tl.tuple:
    """The normalized rows, and their inverse deviations. Where there is no channel, both x and those are zero."""
    centred = x.to(tl.float32)
    if not RMS:
        centred = tl.where(is_channel, centred - _mean(centred, numbers), 0.0)
    rstd = tl.rsqrt(_mean(centred * centred, numbers) + numbers[1].to(tl.float32, bitcast=True))
    return centred * rstd, rstd


@triton.jit
def layer_norm(
    x: tl.tensor,
    affine: tl.tuple,
    tensors: tl.tuple,
    rows: tl.tensor,
    vectors: tl.tensor,
    numbers: tl.tuple,
    sample_rows: tl.tuple,
    RMS: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block loads AT_ONCE tiles before it uses any. They go backwards, since the last rows are still in the cache."""
    start = (tl.num_programs(0) - 1 - tl.program_id(0)).to(rows.dtype) * (AT_ONCE * ROWS)
    channel, is_channel = _channels(vectors, VECTOR, ROWS, COLUMNS)
    await_previous_kernel(STARTS_EARLY)
    tiles, weights = (), ()  # type: tuple[tl.tuple, tl.tuple]
    for n in tl.static_range(AT_ONCE):
        row = start + n * ROWS + tl.arange(0, ROWS)[:, None]
        at, wanted = row * vectors * VECTOR + channel, (row < rows) & is_channel
        sample_start = divide(tl.minimum(row, rows - 1), sample_rows)[0] * vectors * VECTOR
        operands = read_elements(read_coefficients(tensors, sample_start, channel, KINDS), tensors, at, wanted, KINDS)
        tiles += ((tl.load(x + at, wanted, 0.0), operands, at, wanted),)
    for place in tl.static_range(0 if affine is None else len(affine)):
        weights += (tl.load(affine[place] + channel),)
    for n in tl.static_range(AT_ONCE):
        y = _normalized(tiles[n][0], is_channel, numbers, RMS)[0]
        if len(weights) > 0:
            y *= weights[0].to(tl.float32)
        if len(weights) > 1:
            y += weights[1].to(tl.float32)
        write_outputs(y, tiles[n][1], tensors, tiles[n][2], tiles[n][3], COMPUTE)


@triton.jit
def layer_norm_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    numbers: tl.tuple,
    RMS: tl.constexpr,
    SUMS: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """The blocks take the tiles in turns, and each asks for its next tile before it works on the last.

    SUMS are places among dweight, dbias and the sum of dx. Each pair of them has its own channels in `partials`.
    """
    part, parts = tl.program_id(0), tl.num_programs(0)
    channel, is_channel = _channels(vectors, VECTOR, ROWS, COLUMNS)
    start, down = part.to(rows.dtype) * ROWS, tl.arange(0, ROWS)[:, None]
    sums = (tl.zeros([ROWS, COLUMNS], tl.float32),) * len(SUMS)
    await_previous_kernel(STARTS_EARLY)
    factor = tl.cast(1.0, tl.float32) if weight is None else tl.load(weight + channel).to(tl.float32)
    at, wanted = (start + down) * vectors * VECTOR + channel, (start + down < rows) & is_channel
    coming = tl.load(dy + at, wanted, 0.0), tl.load(x + at, wanted, 0.0)
    while start < rows:
        at, wanted = (start + down) * vectors * VECTOR + channel, (start + down < rows) & is_channel
        gradient, values, start = coming[0].to(tl.float32), coming[1], start + parts * ROWS
        later, exists = (start + down) * vectors * VECTOR + channel, (start + down < rows) & is_channel
        coming = tl.load(dy + later, exists, 0.0), tl.load(x + later, exists, 0.0)

        normal, rstd = _normalized(values, is_channel, numbers, RMS)
        weighted = tl.where(wanted, gradient * factor, 0.0)
        result = weighted - normal * _mean(weighted * normal, numbers)
        result = (result if RMS else result - _mean(weighted, numbers)) * rstd
        tl.store(dx + at, result, wanted)
        terms, added = (gradient * normal, gradient, result), ()  # type: tuple[tl.tuple, tl.tuple]
        for place in tl.static_range(len(SUMS)):
            added += (sums[place] + terms[SUMS[place]],)
        sums = added

    own = tl.arange(0, COLUMNS)
    for place in tl.static_range(len(SUMS)):
        pair = ((place // 2 * vectors * VECTOR + own).to(tl.int64) * parts + part) * 2
        tl.store(partials + pair + place % 2, tl.sum(sums[place], 0).to(tl.float64), own < vectors * VECTOR)
