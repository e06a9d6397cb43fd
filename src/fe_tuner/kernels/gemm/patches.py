"""A product for Hopper that copies each patch of the image to shared memory once, for all taps.

The image is cut into strips that are PITCH pixels wide, with the lines of all planes below one another and their
padding between them. Read as one long row of pixels, a strip makes each tap a fixed offset. The outputs that fall on
padding, or whose taps wrap round to the next line, are computed and dropped.

A tap's rows start anywhere in a swizzled buffer. That is right because the buffer itself is aligned, and the tensor
cores swizzle by the address. `candidates/implicit_gemm/patches.py` sets it up.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..common import await_previous_kernel, divide, is_within
from .compatible import barrier, start_copy, window
from .indexing import in_own_group, write


@gluon.constexpr_function
def _copying_layout(chunk: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // chunk, chunk // 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _writing_layout(rows: int, columns: int, run: int, warps: int) -> gl.DistributedLinearLayout:
    """The sums' layout once each thread has `run` neighbouring filters."""
    powers = [2**bit for bit in range(10)]
    registers = [[0, step] for step in powers if step < run or 4 * run <= step < columns]
    registers += [[step, 0] for step in powers if step == 8 or 16 * warps <= step < rows]
    lanes = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16 * n, 0] for n in powers if n < warps], [], [rows, columns])


@gluon.jit
def _indices(ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def _place(box: tl.tensor, pixel: tl.tensor, strips: tl.tuple, ROWS: tl.constexpr, PITCH: tl.constexpr) -> tl.tuple:
    """The plane, the line and the column of the outputs that start at these pixels of a box's patch."""
    across, width, period, _ = strips
    down, strip = divide(box, across)
    plane, line = divide(down * (ROWS // PITCH) + pixel // PITCH, period)
    return plane, line, strip * width + pixel % PITCH


@gluon.jit
def _copy_patch(
    patch: gl.shared_memory_descriptor,
    image: tl.tensor,
    box: tl.tensor,
    chunk: tl.tensor,
    own_set: tl.tensor,
    geometry: tl.tuple,
    ROWS: tl.constexpr,
    PITCH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """What is not copied becomes zero."""
    CHUNK: tl.constexpr = patch.shape[2]
    pixel_pieces, set_pieces, strips, tap_chunks, axes = geometry
    depth_tap, in_tap = divide(chunk, tap_chunks) if len(axes) == 3 else (0, chunk)
    for part in gl.static_range(len(PARTS)):
        pixel, channel = _indices(PARTS[part][1], CHUNK, _copying_layout(CHUNK, gl.num_warps()))
        plane, line, column = _place(box, PARTS[part][0] + pixel, strips, ROWS, PITCH)
        line, column, is_inside = line - axes[1][4], column - axes[0][4], plane < strips[3]
        if len(axes) == 3:
            inputs, _, outputs, stride, padding, dilation = axes[2]
            sample, depth = divide(plane, outputs)
            depth = depth * stride - padding + depth_tap * dilation
            plane, is_inside = sample * inputs + depth, is_inside & is_within(depth, inputs)
        is_inside &= is_within(line, axes[1][0]) & is_within(column, axes[0][0])
        start = ((plane * axes[1][0] + line) * axes[0][0] + column) * pixel_pieces + own_set * set_pieces[0]
        channel += in_tap * CHUNK
        to = window(patch, PARTS[part][0], PARTS[part][1])
        start_copy(to, image + (start * 8 + channel), is_inside & (channel // 8 < set_pieces[0]))


@gluon.jit
def _copy_filters(
    weights: gl.shared_memory_descriptor,
    slot: tl.tensor,
    filters: tl.tensor,
    chunk: tl.tensor,
    own: tl.tuple,
    geometry: tl.tuple,
    MERGES: tl.constexpr,
    TAPS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Filters are dealt to the columns so that a thread ends up with RUN neighbours, and stores them at once."""
    CHUNK: tl.constexpr = weights.shape[2]
    own_set, first_member, members, group = own
    tap_chunks, axes = geometry[3], geometry[4]
    depth_tap, in_tap = divide(chunk, tap_chunks) if len(axes) == 3 else (0, chunk)
    depth_taps = axes[2][1][0] if len(axes) == 3 else 1
    column, channel = _indices(weights.shape[1], CHUNK, _copying_layout(CHUNK, gl.num_warps()))
    member = column // (4 * RUN) * (4 * RUN) + column % 8 // 2 * RUN + column % (4 * RUN) // 8 * 2 + column % 2
    member, piece = gl.minimum(first_member + member, members - 1), in_tap * (CHUNK // 8) + channel // 8
    has_weight = piece < group[0]
    if MERGES:
        piece, has_weight = in_own_group(member, piece, group)
    start = ((own_set * members + member) * depth_taps + depth_tap) * TAPS * group[0] + piece
    first = filters + (start * 8 + channel % 8)
    for tap in range(TAPS):
        start_copy(weights.index(slot * TAPS + tap), first + tap * group[0] * 8, has_weight)


@gluon.jit
def patch_gemm(
    image: tl.tensor,
    filters: tl.tensor,
    tensors: tl.tuple,
    sets: tl.tuple,
    column_blocks: tl.tuple,
    pixel_pieces: tl.tensor,
    set_pieces: tl.tuple,
    group: tl.tuple,
    result: tl.tuple,
    strips: tl.tuple,
    boxes: tl.tensor,
    turns: tl.tuple,
    chunks: tl.tuple,
    tap_chunks: tl.tuple,
    axes: tl.tuple,
    MERGES: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PITCH: tl.constexpr,
    OFFSETS: tl.constexpr,
    PARTS: tl.constexpr,
    PATCH: tl.constexpr,
    STAGES: tl.constexpr,
    KEPT: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block has COLUMNS filters, and takes box after box of ROWS outputs. `turns` blocks share a set's boxes.

    A step adds one chunk: CHUNK channels at one tap in depth. Its patch is copied STAGES steps ahead, in PARTS whose
    sizes are powers of two. The filters of all KEPT chunks stay; if that is 0, they come with each patch.
    `axes` are the width, the height, and any depth.
    """
    TAPS: tl.constexpr = len(OFFSETS)
    RUN: tl.constexpr = min(8, COLUMNS // 4)
    SWIZZLED: tl.constexpr = gl.NVMMASharedLayout(2 * CHUNK, 16)
    SUMMING: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16])
    WRITING: tl.constexpr = _writing_layout(ROWS, COLUMNS, RUN, gl.num_warps())
    SLOTS: tl.constexpr = KEPT if KEPT else STAGES
    weights = gl.allocate_shared_memory(image.dtype.element_ty, [SLOTS * TAPS, COLUMNS, CHUNK], SWIZZLED)
    patches = ()  # type: tl.tuple
    for _ in gl.static_range(STAGES):
        patches += (gl.allocate_shared_memory(image.dtype.element_ty, [PATCH // 8, 8, CHUNK], SWIZZLED),)

    rest, column_block = divide(gl.program_id(0), column_blocks)
    first_box, own_set = divide(rest, sets)
    steps = divide(boxes - first_box + turns[0] - 1, turns)[0] * chunks[0]
    geometry = pixel_pieces, set_pieces, strips, tap_chunks, axes
    own = own_set, column_block * COLUMNS, result[0] * 8, group
    await_previous_kernel(STARTS_EARLY)
    if KEPT:
        for kept in range(chunks[0]):
            _copy_filters(weights, kept, filters, tl.cast(kept, tl.int32), own, geometry, MERGES, TAPS, RUN)

    sums = gl.zeros([ROWS, COLUMNS], gl.float32, SUMMING)
    for ahead in tl.range(steps + STAGES, disable_licm=True):  # hoisted, the addresses would fill the registers
        turn, chunk = divide(gl.maximum(ahead - STAGES, 0), chunks)
        slot = chunk if KEPT else ahead % STAGES
        if ahead >= STAGES:
            hopper.async_copy.wait_group(STAGES - 1)
            hopper.fence_async_shared()
            barrier()
            products = sums
            for tap in gl.static_range(TAPS):
                pixels, columns = window(patches[0], OFFSETS[tap], ROWS), weights.index(slot * TAPS + tap)
                products = hopper.warpgroup_mma(pixels, columns.permute((1, 0)), products, is_async=True)
            sums = hopper.warpgroup_mma_wait(0, [products])
            barrier()

        if ahead < steps:
            next_turn, next_chunk = divide(tl.cast(ahead, tl.int32), chunks)
            next_box = first_box + next_turn * turns[0]
            _copy_patch(patches[0], image, next_box, next_chunk, own_set, geometry, ROWS, PITCH, PARTS)
            if not KEPT:
                _copy_filters(weights, slot, filters, next_chunk, own, geometry, MERGES, TAPS, RUN)
        hopper.async_copy.commit_group()
        patches = patches[1:] + patches[:1]

        if (ahead >= STAGES) & (chunk == chunks[0] - 1):
            y = sums.reshape(ROWS, COLUMNS // (4 * RUN), RUN // 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)
            y = gl.convert_layout(y, WRITING, assert_trivial=True)
            pixel, member = _indices(ROWS, COLUMNS, WRITING)
            plane, line, column = _place(first_box + turn * turns[0], pixel, strips, ROWS, PITCH)
            width, height = axes[0][2][0], axes[1][2][0]
            is_output = (plane < strips[3]) & (line < height) & (column < width) & (pixel % PITCH < strips[1])
            row = (plane * height + line) * width + column
            write(y, tensors, row, is_output, own[1] + member, own_set, result, KINDS, COMPUTE, 8)
            sums = gl.zeros([ROWS, COLUMNS], gl.float32, SUMMING)
