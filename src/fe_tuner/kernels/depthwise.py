"""Depthwise convolutions with channels last. `candidates/depthwise/kernels.py` sets them up.

Every tensor here has a row for each thread, and a column for each of its WIDTH neighbouring channels. A thread works
along a strip of outputs in one row of the image, and loads each input of a row once for all taps.

COLUMNS has the inputs that a strip needs of a row, counted from its origin, each with whether it can be outside the
image. TERMS has, for each tap and each output of the strip, the place in COLUMNS of the input, or else -1.
The first WHOLE outputs exist in every strip. Offsets have the bits of `outputs` and of the counts in `axes`.
"""

import triton
import triton.language as tl

from .common import await_previous_kernel, divide, is_within, item
from .epilogue import read_coefficients, read_elements, write_outputs


@triton.jit
def _meeting(output: tl.tensor, turn: tl.tensor, axis: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """The tap and the input of an output's term along the depth or height, and whether there is such a term.

    `axis` is the count of inputs and the padding. AXIS is the turns, taps, stride, dilation and, if transposed, the
    first tap's factor and the period of the taps that fall on an input.
    """
    if len(AXIS) == 4:
        tap, pixel = turn, output * AXIS[2] - axis[1] + turn * AXIS[3]
        exists = is_within(pixel, axis[0])
    else:
        reach = (output + axis[1]).to(tl.uint32)
        tap = (reach // (AXIS[2] // AXIS[5]) % AXIS[5] * AXIS[4] % AXIS[5]).to(tl.int32) + turn * AXIS[5]
        rest = output + axis[1] - tap * AXIS[3]
        pixel = (rest.to(tl.uint32) // AXIS[2]).to(tl.int32)
        exists = (rest >= 0) & (pixel * AXIS[2] == rest) & (pixel < axis[0]) & (tap < AXIS[1])
        tap = tl.minimum(tap, AXIS[1] - 1)
    return tap, pixel, exists


@triton.jit
def _row(
    image: tl.tensor,
    place: tl.tuple,
    turn: tl.tensor,
    axes: tl.tuple,
    channels: tl.tensor,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """The inputs that a strip meets in one turn, which are zeros outside the image, and their row of the filter."""
    sample, depth, height, origin, exists = place
    tap_row, pixel, is_inside = _meeting(height, turn % HEIGHT[0], axes[1], HEIGHT)
    plane = sample
    if DEPTH is not None:
        tap, layer, is_in_depth = _meeting(depth, turn // HEIGHT[0], axes[0], DEPTH)
        tap_row, plane = tap_row + tap * HEIGHT[1], sample * axes[0][0] + layer
        is_inside &= is_in_depth
    is_inside &= exists
    image += ((plane * axes[1][0] + pixel) * axes[2][0] + origin) * channels
    values = ()  # type: tl.tuple
    for n in tl.static_range(len(COLUMNS)):
        wanted = is_inside & is_within(origin + COLUMNS[n][0], axes[2][0]) if COLUMNS[n][1] else is_inside
        values += (tl.load(image + COLUMNS[n][0] * channels, wanted, 0.0),)
    return values, tap_row


@triton.jit
def _add_row(
    sums: tl.tuple,
    values: tl.tuple,
    weights: tl.tensor,
    tap_stride: tl.tensor,
    TAPS: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tuple:
    for tap in tl.static_range(TAPS):
        factor, totals = tl.load(weights + tap * tap_stride).to(tl.float32), ()  # type: tl.tensor, tl.tuple
        for output in tl.static_range(len(sums)):
            total = sums[output]
            if item(TERMS, tap, output) >= 0:
                total = tl.fma(factor, values[item(TERMS, tap, output)].to(tl.float32), total)
            totals += (total,)
        sums = totals
    return sums


@triton.jit
def depthwise(
    image: tl.tensor,
    weights: tl.tensor,
    tensors: tl.tuple,
    threads: tl.tensor,
    digits: tl.tuple,
    axes: tl.tuple,
    outputs: tl.tensor,
    vectors: tl.tensor,
    THREADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    TURNS: tl.constexpr,
    TAPS: tl.constexpr,
    LENGTH: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
    WHOLE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    UNROLLED: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A forward pass or a data gradient. With a CHANNEL_STRIDE of 1, the filter has its channels last.

    `digits` take a thread's number apart. Neighbours go down the image, so that they share inputs in the L1 cache.
    """
    number = tl.program_id(0) * THREADS + tl.arange(0, THREADS)[:, None]
    exists = number < threads
    rest, lane = divide(tl.where(exists, number, 0), digits[0])
    rest, height = divide(rest, digits[1])
    rest, band = divide(rest, digits[2])
    plane, strip = divide(rest, digits[3])
    sample, depth = plane, plane
    if DEPTH is not None:
        sample, depth = divide(plane, digits[4])
    channels, channel = vectors * WIDTH, (band * digits[0][0] + lane) * WIDTH + tl.arange(0, WIDTH)[None, :]
    tap_stride = channels if CHANNEL_STRIDE == 1 else 1
    image += channel
    weights += channel.to(outputs.dtype) * CHANNEL_STRIDE
    place, zeros, sums = (sample, depth, height, strip * STEP, exists), tl.zeros([THREADS, WIDTH], tl.float32), ()  # type: tl.tuple, tl.tensor, tl.tuple
    for _ in tl.static_range(LENGTH):
        sums += (zeros,)
    await_previous_kernel(STARTS_EARLY)
    coefficients = read_coefficients(tensors, sample.to(outputs.dtype) * channels, channel, KINDS)
    for turn in tl.range(0, TURNS, loop_unroll_factor=UNROLLED):
        values, tap_row = _row(image, place, turn, axes, channels, DEPTH, HEIGHT, COLUMNS)
        sums = _add_row(
            sums, values, weights + tl.cast(tap_row, outputs.dtype) * TAPS * tap_stride, tap_stride, TAPS, TERMS
        )
    first = strip * LENGTH
    at = ((plane * digits[1][0] + height) * outputs + first) * channels + channel
    has, operands = (), ()  # type: tl.tuple, tl.tuple
    for output in tl.static_range(LENGTH):
        has += (exists if output < WHOLE else exists & (first + output < outputs),)
        operands += (read_elements(coefficients, tensors, at + output * channels, has[output], KINDS),)
    for output in tl.static_range(LENGTH):
        write_outputs(sums[output], operands[output], tensors, at + output * channels, has[output], COMPUTE)


@triton.jit
def depthwise_wgrad(
    image: tl.tensor,
    dy: tl.tensor,
    parts: tl.tensor,
    threads: tl.tensor,
    strips: tl.tensor,
    turns: tl.tensor,
    digits: tl.tuple,
    strip_digits: tl.tuple,
    axes: tl.tuple,
    outputs: tl.tensor,
    vectors: tl.tensor,
    THREADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    TAPS: tl.constexpr,
    LENGTH: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
    WHOLE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A thread sums one row of the filter's gradient over `turns` strips."""
    number = tl.program_id(0) * THREADS + tl.arange(0, THREADS)[:, None]
    rest, lane = divide(number, digits[0])
    rest, tap_row = divide(rest, digits[1])
    part, band = divide(rest, digits[2])
    channels, channel = vectors * WIDTH, (band * digits[0][0] + lane) * WIDTH + tl.arange(0, WIDTH)[None, :]
    image += channel
    zeros, sums = tl.zeros([THREADS, WIDTH], tl.float32), ()  # type: tl.tensor, tl.tuple
    for _ in tl.static_range(TAPS):
        sums += (zeros,)
    await_previous_kernel(STARTS_EARLY)
    turn = turns * 0
    while turn < turns:
        exists = (number < threads) & (part * turns + turn < strips)
        rest, height = divide(part * turns + turn, strip_digits[0])
        plane, strip = divide(rest, strip_digits[1])
        sample, depth = plane, plane
        if DEPTH is not None:
            sample, depth = divide(plane, strip_digits[2])
        place, first = (sample, depth, height, strip * STEP, exists), strip * LENGTH
        values = _row(image, place, tap_row, axes, channels, DEPTH, HEIGHT, COLUMNS)[0]
        start = dy + channel + ((plane * strip_digits[0][0] + height) * outputs + first) * channels
        gradients, has, totals = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
        for output in tl.static_range(LENGTH):
            has += (exists if output < WHOLE else exists & (first + output < outputs),)
            gradients += (tl.load(start + output * channels, has[output], 0.0).to(tl.float32),)
        for tap in tl.static_range(TAPS):
            total = sums[tap]
            for output in tl.static_range(LENGTH):
                if item(TERMS, tap, output) >= 0:
                    added = tl.fma(gradients[output], values[item(TERMS, tap, output)].to(tl.float32), total)
                    # Past the end of the row, a zero would meet real inputs, and spread their Inf or NaN.
                    total = added if output < WHOLE else tl.where(has[output], added, total)
            totals += (total,)
        sums = totals
        turn += 1
    parts += (part.to(tl.int64) * digits[1][0] + tap_row) * TAPS * channels + channel
    for tap in tl.static_range(TAPS):
        tl.store(parts + tap * channels, sums[tap], number < threads)


@triton.jit
def sum_parts(
    parts: tl.tensor,
    dw: tl.tensor,
    count: tl.tensor,
    channels: tl.tuple,
    taps: tl.tensor,
    SLICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """From `count` x taps x channels to channels x taps, in a fixed order."""
    size, at = channels[0] * taps, tl.program_id(0).to(channels[0].dtype) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tap, channel = divide(at, channels)
    sums, first, part = tl.zeros([SLICES, COLUMNS], tl.float32), count * 0, tl.arange(0, SLICES)[:, None]
    await_previous_kernel(STARTS_EARLY)
    while first < count:
        sums += tl.load(parts + (first + part).to(tl.int64) * size + at, (first + part < count) & (at < size), 0.0)
        first += SLICES
    tl.store(dw + channel * taps + tap, tl.sum(sums, 0, keep_dims=True), at < size)
