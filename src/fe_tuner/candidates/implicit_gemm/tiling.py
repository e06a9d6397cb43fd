"""How the implicit GEMM kernel divides a convolution among blocks and warps, and what each way should cost."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...hardware import Gpu
from ...ops.conv.axis import Axis, spatial_axes
from ...ops.conv.graph import Convolution
from ...ops.limits import bytes_moved

_MOST_PRODUCTS, _MOST_COPIES = 600, 28  # for one thread in one chunk, which is unrolled
_MOST_REGISTERS = 200  # for a thread
_MOST_THREADS, _MOST_BLOCKS = 1536, 16  # of an SM
_BYTES_PER_US, _MULTIPLIES_PER_US = 2.8e6, 3.5e8  # of an H100; only their proportions matter

Axes = tuple[Axis, ...]  # batch, depth, height and width


def axes_of(graph: Convolution) -> Axes:
    batch = graph.image_shape[0]
    if set(graph.filter_shape[2:]) == set(graph.stride) == {1} and set(graph.padding) == {(0, 0)}:
        pixels = batch * math.prod(graph.image_shape[2:])
        return Axis(), Axis(), Axis(), Axis(pixels, 1, pixels)
    return Axis(batch, 1, batch), *spatial_axes(graph)


class Box(NamedTuple):
    sizes: tuple[int, ...]
    number: int  # of boxes that cover the result
    patch: int  # pixels of the image under one


@functools.lru_cache(maxsize=256)
def best_box(axes: Axes, rows: int, narrowest: int = 8) -> Box:
    """The box of at most `rows` outputs that wastes the least, in empty rows and in pixels that are copied twice."""
    boxes, widths = [], [rows, *(width for width in (64, 32, 16, 8) if width >= narrowest)]
    for longest in itertools.product(widths, (rows, 8, 4), (rows,), (rows,)):
        sizes: list[int] = []
        for axis, most in zip(reversed(axes), longest):
            sizes.insert(0, axis.evened(min(most, rows // math.prod(sizes))))
        number = math.prod(-(-axis.outputs // size) for axis, size in zip(axes, sizes))
        boxes.append(Box(tuple(sizes), number, math.prod(map(Axis.patch, axes, sizes))))
    return min(boxes, key=lambda box: box.number * (2 * rows + box.patch))


class Tiling(NamedTuple):
    """block.cuh says what these mean. A row tile has 16 outputs, and a column tile 8 filters."""

    row_warps: int
    row_tiles: int
    column_warps: int
    column_tiles: int
    side: int
    split: int
    pieces: int
    stages: int
    teams: int = 0  # of by_warpgroups.cu; 0 for convolve.cu

    @property
    def rows(self) -> int:
        return 16 * self.row_warps * self.row_tiles

    @property
    def columns(self) -> int:
        return 8 * self.column_warps * self.column_tiles

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps * self.side * self.split


class Launch(NamedTuple):
    tiling: Tiling
    box: Box
    blocks: int
    shared_bytes: int
    resident: int  # blocks on an SM
    estimated_us: float


def _divisions(graph: Convolution) -> Iterator[tuple[int, int, int, int, int]]:
    """Ways to divide filters and channels: column warps, column tiles, side, split and pieces."""
    tiles, pieces = graph.filters // 8, graph.channels // 8
    for warps, most in itertools.product((1, 2), (2, 4, 6, 8)):
        blocks = -(-tiles // (warps * most))
        each = -(-tiles // (warps * blocks))
        if (warps > 1 and each < 3) or each == 7:
            continue
        for side in range(2, 9) if blocks == warps == 1 else ():
            if graph.groups % side == 0:
                yield warps, each, side, 1, pieces
        for split, longest in itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16)):
            chunks = -(-pieces // (split * longest))
            own = -(-pieces // (split * chunks))
            own += own % 2 if chunks > 1 and own > 1 else 0  # a chunk then starts at a whole sector
            if pieces >= 2 * split or split == 1:
                yield warps, each, 1, split, own


def launches(graph: Convolution, gpu: Gpu) -> list[Launch]:
    """The tilings that fit the GPU, the cheapest first."""
    axes, found = axes_of(graph), []
    outputs = math.prod(axis.outputs for axis in axes)
    for column_warps, column_tiles, side, split, pieces in dict.fromkeys(_divisions(graph)):
        chunks = -(-graph.channels // (8 * split * pieces))
        if split > 1 and outputs * graph.filters * graph.groups > 4096 * gpu.sm_count:  # there are blocks enough
            continue
        for row_warps, row_tiles in itertools.product((1, 2, 4, 8), (1, 2, 4)):
            for stages in {min(chunks, most) for most in (2, 3, 4)}:
                tiling = Tiling(row_warps, row_tiles, column_warps, column_tiles, side, split, pieces, stages)
                if (3 if outputs > 32 else 1) <= tiling.warps <= 8 and tiling.rows < 2 * outputs + 16:
                    found.append(_launch(graph, gpu, tiling, best_box(axes, tiling.rows), chunks))
    return sorted(filter(None, found), key=lambda launch: (launch.estimated_us, launch.tiling))


def _launch(graph: Convolution, gpu: Gpu, tiling: Tiling, box: Box, chunks: int) -> Launch | None:
    _, row_tiles, _, column_tiles, side, split, pieces, stages, _ = tiling
    taps, threads, tiles = math.prod(graph.filter_shape[2:]), 32 * tiling.warps, row_tiles * column_tiles
    steps, across, filters = -(-taps * pieces // 2), side * split * pieces, side * tiling.columns
    copies = box.patch * across + filters * taps * split * pieces
    stage = 16 * (box.patch * (across | 1) + filters * (taps * split * pieces | 1))
    shared_bytes = max(stages * stage, 4 * (split - 1) * tiling.rows * tiling.columns)
    registers = 44 + 4 * row_tiles + tiles * (4 + 2 * graph.epilogue.count("element"))
    registers += 2 * copies // threads if chunks > 1 else 0  # the addresses are kept from chunk to chunk
    resident = min(gpu.resident_blocks(shared_bytes, registers * threads), _MOST_THREADS // threads, _MOST_BLOCKS)
    if not resident or steps * tiles > _MOST_PRODUCTS or copies > _MOST_COPIES * threads or registers > _MOST_REGISTERS:
        return None
    blocks = box.number * -(-graph.filters // tiling.columns) * graph.groups // side

    # In an SM's cycles: what a block asks of the tensor cores, shared memory and the L2 cache, and how long it takes
    # however idle those are. The factors were fitted to 2,000 times on an H100.
    units = (
        0.7 * chunks * steps * tiles * tiling.warps,
        2.0 * chunks * steps * (row_tiles + -(-column_tiles // 2)) * tiling.warps,
        0.4 * chunks * copies * (1 + 1.2 / across) + 0.1 * tiling.rows * filters * _passes(graph),
    )
    alone = tiles * (220 + 11 * chunks * steps + 13 * (split - 1))
    on_an_sm = -(-blocks // gpu.sm_count)
    cycles = math.hypot(on_an_sm * (max(units) + 0.7 * sum(units)), -(-on_an_sm // resident) * alone)
    time_us = 1.4 + math.hypot(cycles / 1750, 1.3 * memory_us(graph))
    return Launch(tiling, box, blocks, shared_bytes, min(resident, on_an_sm), time_us)


def memory_us(graph: Convolution) -> float:
    return bytes_moved(graph) / _BYTES_PER_US


def _passes(graph: Convolution) -> int:
    """How many tensors of the result's size the epilogue reads or writes."""
    return len(graph.outputs) + graph.epilogue.count("element")


def cudnn_estimate_us(graph: Convolution) -> float:
    """What cuDNN should take on the same scale. It fills whole tiles, and has few epilogues for nothing."""
    rows, _, depth = graph.product_sizes
    if graph.groups > 1:
        tile = 2 * graph.filters * max(32, graph.channels)
    else:
        tile = -(-graph.filters // 64) * 64 * -(-graph.channels // 32) * 32
    multiplies = rows * math.prod(graph.filter_shape[2:]) * graph.groups * tile * (graph.result.itemsize // 2)
    epilogue_us = graph.result.nbytes / _BYTES_PER_US if graph.compiles_every_plan else 0
    return 3.3 + depth / 900 + math.hypot(memory_us(graph), multiplies / _MULTIPLIES_PER_US) + epilogue_us
