"""How the weight gradient's kernel divides its work among blocks and warps, and what each way should cost."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...hardware import Gpu
from ...ops.conv.axis import Axis, spatial_axes
from ...ops.conv.graph import Convolution
from .boxes import Axes, Box, best_box

_MOST_THREADS = 1536  # of an SM
_MOST_TILES, _MOST_DIRECT_COPIES = 32, 24  # for a warp, and for a thread in one box
_CYCLES_PER_US, _BYTES_PER_US = 1750, 3.5e6  # of a Hopper GPU; only their proportions matter


class Problem(NamedTuple):
    """The graph as the kernel sees it. If `swapped`, the taps shift the response, and not the image."""

    graph: Convolution
    swapped: bool
    merged: int  # groups that it takes as one

    @property
    def channels(self) -> tuple[int, int]:
        """Of the shifted tensor and of the still one, in one merged group."""
        image, response = self.merged * self.graph.channels, self.merged * self.graph.filters
        return (response, image) if self.swapped else (image, response)

    @property
    def axes(self) -> Axes:
        graph, batch = self.graph, self.graph.image_shape[0]
        spatial = [axis.flipped() if self.swapped else axis for axis in spatial_axes(graph)]
        if all(axis == Axis(axis.inputs, 1, axis.inputs) for axis in spatial):
            pixels = math.prod(graph.image_shape[2:])
            spatial = [Axis(), Axis(), Axis(pixels, 1, pixels)]
        return Axis(batch, 1, batch), *spatial


class Tiling(NamedTuple):
    """products.cu says what these mean."""

    chunk: int
    column_tiles: int
    row_warps: int
    row_tiles: int
    slices: int
    stages: int
    parts: int


class Launch(NamedTuple):
    problem: Problem
    tiling: Tiling
    box: Box
    chunks: int
    column_blocks: int
    all_row_tiles: int
    shared_bytes: int
    resident: int  # blocks on an SM
    estimated_us: float

    @property
    def shares(self) -> int:
        """The blocks that one part takes."""
        return self.problem.graph.groups // self.problem.merged * self.chunks * self.column_blocks

    @property
    def vectors(self) -> int:
        """Of four sums, in one part."""
        return self.shares * self.all_row_tiles * self.tiling.column_tiles * 32


def _problems(graph: Convolution) -> Iterator[Problem]:
    can_swap = set(graph.stride) == {1} and all(axis.flipped().padding >= 0 for axis in spatial_axes(graph))
    for merged in (1, 2, 4, 8):
        if graph.groups % merged == 0 and (merged == 1 or merged * max(graph.channels, graph.filters) <= 32):
            yield Problem(graph, False, merged)
            if can_swap and graph.filters < graph.channels:
                yield Problem(graph, True, merged)


def _evened(count: int, unit: int, longest: tuple[int, ...]) -> set[int]:
    """Lengths, in whole units, that cover `count` as evenly as runs of each longest length can."""
    return {-(-count // (-(-count // most) * unit)) * unit for most in longest}


def launches(graph: Convolution, gpu: Gpu) -> list[Launch]:
    """The tilings that fit the GPU, the cheapest first."""
    found: list[Launch] = []
    in_piece, taps = 16 // graph.inputs[0].itemsize, math.prod(graph.filter_shape[2:])
    narrowest = 8 if graph.layout == "nhwc" else 32  # channels first, a box's rows are what is read at once
    for problem in _problems(graph):
        (shifted, still), axes = problem.channels, problem.axes
        chunks = {shifted} if shifted < in_piece == 4 else _evened(shifted, in_piece, (8, 16, 32, 64))
        for chunk, columns, pixels in itertools.product(chunks, _evened(still, 8, (32, 64)), (64, 128, 256, 512)):
            box, all_tiles = best_box(axes, pixels, narrowest), -(-taps * chunk // 16)
            for row_warps in {-(-all_tiles // most) for most in (2, 4, 8)}:
                for slices in {max(1, 4 // row_warps), max(1, 8 // row_warps)}:
                    tiling = Tiling(chunk, columns // 8, row_warps, -(-all_tiles // row_warps), slices, 1, 1)
                    found += _launches(problem, gpu, tiling, box)
    return sorted(set(found), key=lambda launch: (launch.estimated_us, launch.tiling, launch.box, launch.problem[1:]))


def _launches(problem: Problem, gpu: Gpu, tiling: Tiling, box: Box) -> Iterator[Launch]:
    """The tiling with each number of stages and parts that is worth trying."""
    graph, (shifted, still), (chunk, column_tiles, row_warps, row_tiles, slices, _, _) = (
        problem.graph,
        problem.channels,
        tiling,
    )
    itemsize, warps, tiles = graph.inputs[0].itemsize, row_warps * slices, row_tiles * column_tiles
    in_piece, pixels = 16 // itemsize, -(-math.prod(box.sizes) // 16) * 16
    patch_pitch = chunk * itemsize if chunk < in_piece else 16 * (chunk // in_piece | 1)
    stage = -(-box.patch * patch_pitch // 16) * 16 + pixels * 16 * (8 * column_tiles // in_piece | 1)
    pieces = (box.patch * -(-chunk // in_piece), pixels * 8 * column_tiles // in_piece)
    is_direct = [graph.layout == "nhwc" and itemsize == 2 and count % 8 == 0 for count in (shifted, still)]
    direct = sum(count for count, flag in zip(pieces, is_direct) if flag)
    if warps > 16 or tiles > _MOST_TILES or direct > _MOST_DIRECT_COPIES * 32 * warps:
        return
    counts = (
        -(-shifted // chunk),
        -(-still // (8 * column_tiles)),
        -(-math.prod(graph.filter_shape[2:]) * chunk // 16),
    )
    shares, gathered = graph.groups // problem.merged * counts[0] * counts[1], sum(pieces) - direct
    registers = 40 + 4 * tiles + 6 * row_tiles + 24 * bool(gathered)

    # In an SM's cycles for one box: the tensor cores, shared memory and copies, and its time however idle those are.
    # The factors were fitted to 330 times of 15 layers on an H200.
    steps, runs = pixels // (2 * in_piece), box.patch * is_direct[0] + pixels * is_direct[1]
    busy = steps * row_warps * (1.9 * tiles + 0.64 * (4 * row_tiles + 2 * column_tiles + 1))
    busy += 0.85 * runs + 0.06 * in_piece * gathered
    working = -(-steps // slices) * (100 + 7.5 * tiles)
    waiting = 1050 + 1.7 * (direct + gathered * in_piece / 2) / warps
    memory_us = sum(tensor.nbytes for tensor in graph.inputs) / _BYTES_PER_US
    for stages in (1, 2)[: 1 + bool(direct)]:
        shared_bytes = max(stages * stage + 4 * pixels, 512 * (slices - 1) * row_warps * tiles)
        most = min(gpu.resident_blocks(shared_bytes, registers * 32 * warps), _MOST_THREADS // (32 * warps))
        alone = max(working, waiting) if stages > 1 and not gathered else working + waiting
        for resident in {min(most, wanted) for wanted in (1, 2, 4, 8)} - {0}:
            each = -(-box.number // max(1, resident * gpu.sm_count // shares))
            parts = -(-box.number // each)
            if each == 1 and stages > 1:
                continue
            on_an_sm = -(-shares * parts // gpu.sm_count)
            cycles = each * math.hypot(on_an_sm * busy, -(-on_an_sm // most) * alone)
            cycles += (slices > 1) * 3.5 * on_an_sm * tiles * warps
            parts_us = shares * parts * counts[2] * column_tiles * 256 / _BYTES_PER_US + parts / 300
            time_us = 4 + math.hypot(cycles / _CYCLES_PER_US, memory_us) + parts_us
            own = tiling._replace(stages=stages, parts=parts)
            yield Launch(problem, own, box, *counts, shared_bytes, min(most, on_an_sm), time_us)
