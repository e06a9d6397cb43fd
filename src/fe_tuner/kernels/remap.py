"""Copies between views of the same numbers, and the epilogue as a kernel.

`candidates/forms/remap_kernel.py` sets them up.
A target is a matrix. Every tensor here has three axes: the terms of a sum, and the two sides of a tile.
All sizes are in `numbers`, which may be compiled in, and the constants name them by their places there.

LINES has the quotients, the bounds and the offset of `candidates/forms/remap_lines.py`. A line is the place of its
constant, and then groups of a variable and its factor's place. A group's variables vary along the same axes.
"""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide, is_within, item
from .epilogue import finish


@triton.jit
def _quotient(values: tl.tensor, numbers: tl.tuple, PLACE: tl.constexpr, COMPILED_IN: tl.constexpr) -> tl.tensor:
    if COMPILED_IN:
        unsigned = values.to(tl.uint64) if values.dtype == tl.int64 else values.to(tl.uint32)
        quotient = (unsigned // tl.cast(numbers[PLACE], unsigned.dtype)).to(values.dtype)
    else:
        quotient = divide(values, (numbers[PLACE], numbers[PLACE + 1], numbers[PLACE + 2]))[0]
    return quotient


@triton.jit
def _line(variables: tl.tuple, numbers: tl.tuple, LINE: tl.constexpr) -> tl.tensor:
    total = tl.zeros([1, 1, 1], variables[0].dtype) + numbers[item(LINE, 0)]
    for group in tl.static_range(1, len(LINE)):
        part = variables[item(LINE, group, 0, 0)] * numbers[item(LINE, group, 0, 1)]
        for n in tl.static_range(1, len(item(LINE, group))):
            part += variables[item(LINE, group, n, 0)] * numbers[item(LINE, group, n, 1)]
        total += part
    return total


@triton.jit
def _terms(
    source: tl.tensor,
    variables: tl.tuple,
    exists: tl.tensor,
    numbers: tl.tuple,
    LINES: tl.constexpr,
    RUN: tl.constexpr,
    IN_TILE: tl.constexpr,
    COMPILED_IN: tl.constexpr,
) -> tl.tensor:
    """Loads the terms. Along the last axis, RUN values load as one. Unless IN_TILE, they are one element."""
    for n in tl.static_range(len(item(LINES, 0))):
        variables += (
            _quotient(_line(variables, numbers, item(LINES, 0, n, 0)), numbers, item(LINES, 0, n, 1), COMPILED_IN),
        )
    for n in tl.static_range(len(item(LINES, 1))):
        exists &= is_within(_line(variables, numbers, item(LINES, 1, n, 0)), numbers[item(LINES, 1, n, 1)])
    offset, exists = tl.broadcast(_line(variables, numbers, item(LINES, 2)), exists)
    if RUN > 1:
        # Triton proves from this arithmetic that a run is one aligned load.
        offset = (offset // RUN if IN_TILE else offset) * RUN + tl.arange(0, offset.shape[2])[None, None, :] % RUN
    if RUN == 1 and (IN_TILE or offset.shape[0] > 1):
        # Triton cannot see which axis is the closest in memory. With only one, it lays the threads along our last.
        flat = tl.load(source + offset.reshape(offset.numel), exists.reshape(offset.numel), 0.0)
        terms = flat.reshape(offset.shape)
    else:
        terms = tl.load(source + offset, exists, 0.0)
    return terms


@triton.jit
def _values(
    source: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
    numbers: tl.tuple,
    LINES: tl.constexpr,
    RUN: tl.constexpr,
    IN_TILE: tl.constexpr,
    TERMS: tl.constexpr,
    COMPILED_IN: tl.constexpr,
) -> tl.tensor:
    """The target's elements. TERMS is None, or else how many each has and how many are loaded at once."""
    if TERMS is None:
        values = _terms(source, (row, column, row), exists, numbers, LINES, RUN, IN_TILE, COMPILED_IN)
    else:
        sums = tl.zeros(exists.shape, tl.float32)
        for first in range(0, TERMS[0], TERMS[1]):
            term = (first + tl.arange(0, TERMS[1])[:, None, None]).to(row.dtype)
            terms = _terms(
                source, (row, column, term), exists & (term < TERMS[0]), numbers, LINES, RUN, IN_TILE, COMPILED_IN
            )
            sums += tl.sum(terms.to(tl.float32), 0, keep_dims=True)
        values = sums.to(source.dtype.element_ty)
    return values


@triton.jit
def _vectors(
    source: tl.tensor, block: tl.tensor, numbers: tl.tuple, STEP: tl.constexpr, COMPILED_IN: tl.constexpr
) -> tl.tuple:
    """A block's vectors of the target, their numbers there, and which of them exist.

    STEP is the lines, the terms, the place of the sizes, the values in an element, the elements in a vector, the side
    of a tile or else 0, the rows that load as one, and the threads. The sizes are the rows, and the divisors by the
    vectors and by the tiles in a row.
    """
    SIZES: tl.constexpr = STEP[2]
    WIDTH: tl.constexpr = STEP[3]
    VECTOR: tl.constexpr = STEP[4]
    TILE: tl.constexpr = STEP[5]
    RUN: tl.constexpr = STEP[6]
    if TILE == 0:
        number = block * STEP[7] + tl.arange(0, STEP[7])[None, :, None]
        row = _quotient(number, numbers, SIZES + 1, COMPILED_IN)
        lane = tl.arange(0, VECTOR * WIDTH)[None, None, :]
        column, wanted = (number - row * numbers[SIZES + 1]) * VECTOR + lane // WIDTH, row < numbers[SIZES]
        exists = wanted.broadcast_to(column.shape)
        values = _values(source, row, column, exists, numbers, item(STEP, 0), WIDTH, False, item(STEP, 1), COMPILED_IN)
    else:
        # The source is contiguous from row to row, so read down the tile, and write across it.
        down = _quotient(block, numbers, SIZES + 4, COMPILED_IN)
        top, left = down * TILE, (block - down * numbers[SIZES + 4]) * (TILE // VECTOR)
        row = top + tl.arange(0, TILE)[None, None, :] // RUN * RUN
        column = left * VECTOR + tl.arange(0, TILE)[None, :, None]
        exists = (row < numbers[SIZES]) & (column < numbers[SIZES + 1] * VECTOR)
        values = _values(source, row, column, exists, numbers, item(STEP, 0), RUN, True, item(STEP, 1), COMPILED_IN)
        values = values.permute(0, 2, 1).reshape(1, TILE * TILE // VECTOR, VECTOR)
        place = tl.arange(0, TILE * TILE // VECTOR)[None, :, None]
        own_row, vector = top + place // (TILE // VECTOR), left + place % (TILE // VECTOR)
        number = own_row * numbers[SIZES + 1] + vector
        wanted = (own_row < numbers[SIZES]) & (vector < numbers[SIZES + 1])
    return values, number, wanted


@triton.jit
def rearrange(
    tensors: tl.tuple,
    numbers: tl.tuple,
    STEPS: tl.constexpr,
    INDEX_BITS: tl.constexpr,
    COMPILED_IN: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """`tensors` has each step's source and target. `numbers` starts with each step's first block, and then the end."""
    block = tl.program_id(0).to(tl.int64 if INDEX_BITS == 64 else tl.int32)
    await_previous_kernel(STARTS_EARLY)
    for n in tl.static_range(len(STEPS)):
        if len(STEPS) == 1 or (block >= numbers[n]) & (block < numbers[n + 1]):
            _copy(tensors[n][0], tensors[n][1], block - numbers[n], numbers, item(STEPS, n), COMPILED_IN)


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    block: tl.tensor,
    numbers: tl.tuple,
    STEP: tl.constexpr,
    COMPILED_IN: tl.constexpr,
) -> None:
    values, number, wanted = _vectors(source, block, numbers, STEP, COMPILED_IN)
    tl.store(target + (number * values.shape[2] + tl.arange(0, values.shape[2])[None, None, :]), values, wanted)


@triton.jit
def epilogue(
    source: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    divisors: tl.tuple,
    STEP: tl.constexpr,
    INDEX_BITS: tl.constexpr,
    COMPILED_IN: tl.constexpr,
    IN_A_VECTOR: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """One remap that ends with an epilogue. A vector holds "channels" in a row, "one channel", or "anything".

    `divisors` are by the stride of a sample, by that of a channel, and by the channels. They count whole vectors where
    they can.
    """
    block = tl.program_id(0).to(tl.int64 if INDEX_BITS == 64 else tl.int32)
    await_previous_kernel(STARTS_EARLY)
    values, number, wanted = _vectors(source, block, numbers, STEP, COMPILED_IN)
    VECTOR: tl.constexpr = values.shape[2]
    lane = tl.arange(0, VECTOR)[None, None, :]
    place = tl.where(wanted, number, 0)
    if IN_A_VECTOR == "anything":
        place = place * VECTOR + lane
    sample_start = divide(place, divisors[0])[0] * divisors[2][0]
    if IN_A_VECTOR == "channels":
        sample_start, channel = sample_start * VECTOR, divide(place, divisors[2])[1] * VECTOR + lane
    else:
        channel = divide(divide(place, divisors[1])[0], divisors[2])[1]
    finish(values.to(tl.float32), tensors, number * VECTOR + lane, sample_start, channel, wanted, KINDS, COMPUTE)
