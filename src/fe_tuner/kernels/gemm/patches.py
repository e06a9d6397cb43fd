"""A product for Hopper that copies each patch of the image to shared memory once, for all taps.

The image is cut into strips that are PITCH pixels wide, with the lines of all planes below one another and their
padding between them. Read as one long row of pixels, a strip makes each tap a fixed offset. The outputs that fall on
padding, or whose taps leave the strip, are computed and dropped. With a stride, each phase has a strip of its own.

A tap's rows start anywhere in a swizzled buffer. That is right because the buffer itself is aligned, and the tensor
cores swizzle by the address. `candidates/implicit_gemm/patches.py` sets it up.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..common import await_previous_kernel, divide, is_within, item
from ..epilogue import write_outputs
from ..strided import starts_of
from ..sums import no_sums, store_part, with_tile
from .compatible import allocate_rows, barrier, start_copy, swizzled, window
from .indexing import fetch, in_own_group

_BAND = tl.constexpr(32)  # filters that are finished together, which bounds the registers that an epilogue takes


@gluon.constexpr_function
def _copying_layout(chunk: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // chunk, chunk // 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _filter_layout(rows: int, columns: int, depth: int, warps: int, cached: bool) -> Any:
    """Copies of 8 bytes go through the L1 cache, which those of 16 pass by. Threads follow the order in memory."""
    if not cached:
        return _copying_layout(depth, warps)
    taps = [[2**bit, 0] for bit in range(16) if columns <= 2**bit < rows]
    members = [[column, 0] for column in (1, 8, 16, 2, 4, 32, 64, 128) if column < columns]
    steps = [[0, channel] for channel in (4, 8, 16, 32) if channel < depth] + taps + members
    threads = 4 + warps.bit_length()
    steps += [[0, 0]] * (threads - len(steps))
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], *steps[threads:]], steps[:5], steps[5:threads], [], [rows, depth]
    )


@gluon.constexpr_function
def _summing_layout(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def _writing_layout(rows: int, columns: int, warps: int) -> gl.DistributedLinearLayout:
    """The layout of a band's sums, once each thread has a quarter of its filters side by side."""
    powers, run = [2**bit for bit in range(10)], columns // 4
    registers = [[0, step] for step in powers if step < run]
    registers += [[step, 0] for step in powers if step == 8 or 16 * warps <= step < rows]
    lanes = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16 * n, 0] for n in powers if n < warps], [], [rows, columns])


@gluon.constexpr_function
def _dealt_layout(columns: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, columns // 4], [1, 8, 4], [1, warps, 1], [2, 1, 0])


@gluon.jit
def _dealt(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """A band, or a column beside it, with each thread's own rows along the first dimension."""
    WARPS: tl.constexpr = gl.num_warps()
    ROUNDS: tl.constexpr = values.shape[0] // (16 * WARPS)
    dealt = values.reshape(ROUNDS, WARPS, 2, 8, values.shape[1]).permute(0, 2, 1, 3, 4)
    dealt = dealt.reshape(2 * ROUNDS, 8 * WARPS, values.shape[1])
    return gl.convert_layout(dealt, _dealt_layout(COLUMNS, WARPS), assert_trivial=True)


@gluon.jit
def _no_totals(ROWS: tl.constexpr, SPANS: tl.constexpr) -> tl.tuple:
    """The sums over rows of each band, before the first box."""
    totals = ()  # type: tl.tuple
    for span in gl.static_range(len(SPANS)):
        bands = _bands(_zeros(ROWS, item(SPANS, span, 1)))
        for band in gl.static_range(len(bands)):
            totals += (no_sums(bands[band], _band_indices(ROWS, bands[band].shape[1])[0] < 0, _dealt),)
    return totals


@gluon.jit
def _store_totals(totals: tl.tuple, partials: tl.tensor, own: tl.tuple, part: tl.tuple, TERMS: tl.constexpr) -> None:
    own_set, first_member, members, _, _ = own
    for band in gl.static_range(len(totals)):
        member = first_member + _members(totals[band][0].shape[2])
        store_part(totals[band], partials, own_set * members + member, member < members, part, TERMS)
        first_member += totals[band][0].shape[2]


@gluon.jit
def _members(COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, _dealt_layout(COLUMNS, gl.num_warps()))))


@gluon.jit
def _indices(ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def _band_indices(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    return _indices(ROWS, COLUMNS, _writing_layout(ROWS, COLUMNS, gl.num_warps()))


@gluon.jit
def _filter_indices(weights: gl.shared_memory_descriptor, COLUMNS: tl.constexpr, CACHED: tl.constexpr) -> tl.tuple:
    """Taps, filters and channels. Filters are dealt to the columns so that a thread's sums are of neighbours."""
    ROWS: tl.constexpr = weights.shape[1]
    DEPTH: tl.constexpr = weights.shape[2]
    BAND: tl.constexpr = min(_BAND, COLUMNS)
    row, channel = _indices(ROWS, DEPTH, _filter_layout(ROWS, COLUMNS, DEPTH, gl.num_warps(), CACHED))
    column = row % COLUMNS
    member = column // BAND * BAND + column % 8 // 2 * (BAND // 4) + column % BAND // 8 * 2 + column % 2
    return row // COLUMNS, member, channel


@gluon.jit
def _allocate_filters(
    like: tl.tensor, SLOTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype.element_ty, [SLOTS, ROWS, DEPTH], swizzled(DEPTH))


@gluon.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, _summing_layout(COLUMNS, gl.num_warps()))


@gluon.jit
def _place(box: tl.tensor, pixel: tl.tensor, strips: tl.tuple, ROWS: tl.constexpr, PITCH: tl.constexpr) -> tl.tuple:
    """The plane, line and column of the outputs that start at these pixels, and whether the strip has them."""
    across, width, period, _ = strips
    down, strip = divide(box, across)
    if ROWS % PITCH == 0:
        lines, column = down * (ROWS // PITCH) + pixel // PITCH, pixel % PITCH
    else:
        in_strip = (down * ROWS + pixel).to(tl.uint32)
        lines, column = (in_strip // PITCH).to(tl.int32), (in_strip % PITCH).to(tl.int32)
    plane, line = divide(lines, period)
    return plane, line, strip * width + column, column < width


@gluon.jit
def _pixels_of_inputs(
    box: tl.tensor,
    pixel: tl.tensor,
    phase: tl.tuple,
    depth_tap: tl.tensor,
    strips: tl.tuple,
    axes: tl.tuple,
    ROWS: tl.constexpr,
    PITCH: tl.constexpr,
) -> tl.tuple:
    """Their numbers in the image, and whether they exist."""
    if len(axes) == 0:
        number = box * ROWS + pixel
        is_inside = number < strips[3]
    else:
        plane, line, column, _ = _place(box, pixel, strips, ROWS, PITCH)
        line, column = line * axes[1][3] + (phase[0] - axes[1][4]), column * axes[0][3] + (phase[1] - axes[0][4])
        is_inside = (plane < strips[3]) & is_within(line, axes[1][0]) & is_within(column, axes[0][0])
        if len(axes) == 3:
            inputs, _, outputs, stride, padding, dilation = axes[2]
            sample, depth = divide(plane, outputs)
            depth = depth * stride - padding + depth_tap * dilation
            plane, is_inside = sample * inputs + depth, is_inside & is_within(depth, inputs)
        number = (plane * axes[1][0] + line) * axes[0][0] + column
    return number, is_inside


@gluon.jit
def _pixels_of_outputs(
    box: tl.tensor, pixel: tl.tensor, strips: tl.tuple, axes: tl.tuple, PITCH: tl.constexpr
) -> tl.tuple:
    """Their numbers in the result, and whether they exist."""
    if len(axes) == 0:
        number, is_output = _pixels_of_inputs(box, pixel, None, None, strips, axes, pixel.shape[0], PITCH)
    else:
        plane, line, column, is_output = _place(box, pixel, strips, pixel.shape[0], PITCH)
        width, height = axes[0][2][0], axes[1][2][0]
        is_output &= (plane < strips[3]) & (line < height) & (column < width)
        number = (plane * height + line) * width + column
    return number, is_output


@gluon.jit
def _copy_patch(
    patch: gl.shared_memory_descriptor,
    image: tl.tensor,
    box: tl.tensor,
    chunk: tl.tuple,
    own_set: tl.tensor,
    geometry: tl.tuple,
    ROWS: tl.constexpr,
    PITCH: tl.constexpr,
    PARTS: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """What is not copied becomes zero."""
    DEPTH: tl.constexpr = patch.shape[1]
    pixel_pieces, set_pieces, strips, axes = geometry
    for part in gl.static_range(len(PARTS)):
        pixel, channel = _indices(item(PARTS, part, 1), DEPTH, _copying_layout(DEPTH, gl.num_warps()))
        pixel, phase = pixel + item(PARTS, part, 2), (item(PARTS, part, 3), item(PARTS, part, 4))
        number, is_inside = _pixels_of_inputs(box, pixel, phase, chunk[0], strips, axes, ROWS, PITCH)
        start = number * pixel_pieces + own_set * set_pieces[0]
        channel += chunk[1] * (SLICES * DEPTH)
        first = image + (start * 8 + channel)
        for n in gl.static_range(SLICES):
            to = window(patch, item(PARTS, part, 0) + n * item(PARTS, part, 5), item(PARTS, part, 1))
            start_copy(to, first + n * DEPTH, is_inside & (channel // 8 < set_pieces[0] - n * (DEPTH // 8)))


@gluon.jit
def _copy_filters(
    weights: tl.tuple,
    slot: tl.tensor,
    filters: tl.tensor,
    chunk: tl.tuple,
    own: tl.tuple,
    SPANS: tl.constexpr,
    RUNS: tl.constexpr,
    SLICES: tl.constexpr,
    MERGES: tl.constexpr,
    CACHED: tl.constexpr,
) -> None:
    """Each of `weights` takes one span's filters for one run of taps, tap below tap."""
    DEPTH: tl.constexpr = weights[0].shape[2]
    own_set, first_member, members, group, depth_taps = own
    for part in gl.static_range(len(weights)):
        tap, member, channel = _filter_indices(weights[part], item(SPANS, part // len(RUNS), 1), CACHED)
        tap += item(RUNS, part % len(RUNS), 0)
        member += first_member + item(SPANS, part // len(RUNS), 0)
        start = (
            ((own_set * members + member) * depth_taps + chunk[0]) * (item(RUNS, -1, 0) + item(RUNS, -1, 1)) * group[0]
        )
        for n in gl.static_range(SLICES):
            piece = (chunk[1] * SLICES + n) * (DEPTH // 8) + channel // 8
            has_weight = piece < group[0]
            if MERGES:
                piece, has_weight = in_own_group(member, piece, group)
            first = filters + ((start + piece) * 8 + channel % 8)
            to = weights[part].index(slot * SLICES + n)
            start_copy(to, first + tap * group[0] * 8, has_weight & (member < members))


@gluon.jit
def _add_chunk(
    sums: tl.tuple,
    patch: gl.shared_memory_descriptor,
    weights: tl.tuple,
    slot: tl.tensor,
    RUNS: tl.constexpr,
    OFFSETS: tl.constexpr,
) -> tl.tuple:
    products = ()  # type: tl.tuple
    for span in gl.static_range(len(sums)):
        product = sums[span]
        for n in gl.static_range(len(OFFSETS)):
            for run in gl.static_range(len(RUNS)):
                matrices = weights[span * len(RUNS) + run].index(slot * len(OFFSETS) + n)
                for tap in gl.static_range(item(RUNS, run, 1)):
                    pixels = window(patch, item(OFFSETS, n, item(RUNS, run, 0) + tap), sums[span].shape[0])
                    columns = matrices.slice(tap * sums[span].shape[1], sums[span].shape[1])
                    product = hopper.warpgroup_mma(pixels, columns.permute((1, 0)), product, is_async=True)
        products += (product,)
    added = ()  # type: tl.tuple
    for span in gl.static_range(len(sums)):
        added += (hopper.warpgroup_mma_wait(0, [products[span]]),)
    return added


@gluon.jit
def _bands(sums: tl.tensor) -> tl.tuple:
    """The sums in bands of at most _BAND filters, in the filters' order. Nothing moves between threads."""
    ROWS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    if COLUMNS > _BAND:
        left, right = sums.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        bands = _bands(left) + _bands(right)
    else:
        band = sums.reshape(ROWS, COLUMNS // 8, 4, 2).permute(0, 2, 1, 3).reshape(ROWS, COLUMNS)
        bands = (gl.convert_layout(band, _writing_layout(ROWS, COLUMNS, gl.num_warps()), assert_trivial=True),)
    return bands


@gluon.jit
def patch_gemm(
    image: tl.tensor,
    filters: tl.tensor,
    tensors: tl.tuple,
    partials: tl.tensor,
    sets: tl.tuple,
    column_blocks: tl.tuple,
    pixel_pieces: tl.tensor,
    set_pieces: tl.tuple,
    group: tl.tuple,
    result: tl.tuple,
    strips: tl.tuple,
    boxes: tl.tensor,
    turns: tl.tensor,
    chunks: tl.tensor,
    tap_chunks: tl.tuple,
    axes: tl.tuple,
    pixel_gaps: tl.tuple,
    MERGES: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUNS: tl.constexpr,
    PITCH: tl.constexpr,
    OFFSETS: tl.constexpr,
    PARTS: tl.constexpr,
    PATCH: tl.constexpr,
    STAGES: tl.constexpr,
    KEPT: tl.constexpr,
    CACHED: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block has COLUMNS filters, and takes box after box of ROWS outputs. `turns` blocks share a set's boxes.

    A step adds one chunk: some slices of DEPTH channels, at one tap in depth. Its patch is copied STAGES steps ahead.
    The filters of all KEPT chunks stay; if that is 0, they come with each patch. CACHED ones come through the L1 cache.

    Sizes must be powers of two, so the columns come in SPANS and a plane's taps in RUNS, each with its start and its
    size, and a patch comes in PARTS. OFFSETS are the taps' places in a patch, for each slice.
    `axes` are the width, the height, and any depth. A layer that takes each pixel as it is has none.
    `pixel_gaps` has the pieces that follow each pixel in each of `tensors`, or is None.
    With `partials`, a block's boxes are a part of the sums.
    """
    SLICES: tl.constexpr = len(OFFSETS)
    SLOTS: tl.constexpr = (KEPT if KEPT else STAGES) * SLICES
    weights, patches = (), ()  # type: tuple[tl.tuple, tl.tuple]
    for span in gl.static_range(len(SPANS)):
        for run in gl.static_range(len(RUNS)):
            weights += (_allocate_filters(image, SLOTS, item(RUNS, run, 1) * item(SPANS, span, 1), DEPTH),)
    for _ in gl.static_range(STAGES):
        patches += (allocate_rows(image, PATCH, DEPTH),)

    rest, column_block = divide(gl.program_id(0), column_blocks)
    first_box, own_set = divide(rest, sets)
    geometry, first_member = (pixel_pieces, set_pieces, strips, axes), column_block * COLUMNS
    own = own_set, first_member, result[0] * 8, group, axes[2][1][0] if len(axes) == 3 else 1
    next_box, next_chunk, stage = first_box, first_box * 0, first_box * 0
    totals = () if partials is None else _no_totals(ROWS, SPANS)
    await_previous_kernel(STARTS_EARLY)

    # The turn before the first box only starts the copies. Hoisted, the addresses would fill the registers.
    for number in tl.range(first_box - turns, boxes, turns, disable_licm=True):
        box = tl.cast(number, tl.int32)
        sums, fetched = (), ()  # type: tuple[tl.tuple, tl.tuple]
        for span in gl.static_range(len(SPANS)):
            sums += (_zeros(ROWS, item(SPANS, span, 1)),)
            for band in gl.static_range(0, item(SPANS, span, 1), _BAND):
                pixel, member = _band_indices(ROWS, min(_BAND, item(SPANS, span, 1)))
                row, is_output = _pixels_of_outputs(box, pixel, strips, axes, PITCH)
                member += first_member + (item(SPANS, span, 0) + band)
                starts = tensors if pixel_gaps is None else starts_of(tensors, (row,), pixel_gaps, 8)
                operands, at, wanted = fetch(starts, row, is_output & (box >= 0), member, own_set, result, KINDS, 8)
                fetched += ((operands, starts, at, wanted, is_output),)

        for chunk in tl.range(gl.maximum(1, chunks if box >= 0 else STAGES), disable_licm=True):
            if box >= 0:
                hopper.async_copy.wait_group(STAGES - 1)
                hopper.fence_async_shared()
                barrier()
                sums = _add_chunk(sums, patches[0], weights, chunk if KEPT else stage, RUNS, OFFSETS)
                barrier()
            if next_box < boxes:
                place = divide(next_chunk, tap_chunks) if len(axes) == 3 else (next_chunk * 0, next_chunk)
                _copy_patch(patches[0], image, next_box, place, own_set, geometry, ROWS, PITCH, PARTS, SLICES)
                if next_box == first_box if KEPT else True:
                    slot = next_chunk if KEPT else stage
                    _copy_filters(weights, slot, filters, place, own, SPANS, RUNS, SLICES, MERGES, CACHED)
            hopper.async_copy.commit_group()
            patches, stage = patches[1:] + patches[:1], gl.where(stage + 1 < STAGES, stage + 1, 0)
            is_last = next_chunk + 1 == chunks
            next_box, next_chunk = gl.where(is_last, next_box + turns, next_box), gl.where(is_last, 0, next_chunk + 1)

        if box >= 0:
            bands, later = (), ()  # type: tuple[tl.tuple, tl.tuple]
            for span in gl.static_range(len(SPANS)):
                bands += _bands(sums[span])
            for band in gl.static_range(len(bands)):
                operands, starts, at, wanted, is_output = fetched[band]
                y = write_outputs(bands[band], operands, starts, at, wanted, COMPUTE)
                if partials is not None:
                    later += (with_tile(totals[band], y, operands, is_output, _dealt, TERMS),)
            totals = later

    if partials is not None:
        _store_totals(totals, partials, own, (first_box, turns), TERMS)
