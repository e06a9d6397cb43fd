"""The tilings of the Gluon kernel that copies each patch once, and its launches."""

import functools
import importlib.metadata
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...gpu.system.versions import release
from ...hardware import SM_REGISTERS, Gpu
from ...ops.framed.graph import Framed
from ...ops.triton_kernel import Constant, divisor, triton_kernel
from ...program import Program
from .estimate import PATCH_COSTS, Work, estimated_us
from .in_place import fits_in_place, with_the_frame
from .layer import Layer, axis_arguments
from .offers import Offer
from .strips import Patch, Strips, patch_of, powers_of_two, ways_to_cut

_WORDS = (
    "patch GEMM (tile={rows}x{columns}x{depth}, slices={slices}, warps={warps}, stages={stages}, pitch={pitch}, "
    "groups={groups})"
)
_ROWS_AND_WARPS = ((64, 4), (128, 4), (128, 8), (256, 8))
_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 128, 144, 160, 192)  # each is one power of two, or the sum of two
_MOST_PRODUCTS, _MOST_COPIES = 200, 24  # for one thread in one step, which is unrolled
_MOST_SUMS, _MOST_REGISTERS = 96, 248  # for a thread
_MOST_SLICES, _MOST_PHASES, _MOST_STAGES = 4, 4, 3
_MOST_CACHED_CHANNELS, _MOST_CACHED_BYTES = 48, 48 * 1024
_OLDEST_TRITON = (3, 6)  # whose Gluon has all that the kernel uses


class Tiling(NamedTuple):
    """`kernels/gemm/patches.py` says what these mean."""

    rows: int
    columns: int
    depth: int
    slices: int
    warps: int
    stages: int


class Launch(NamedTuple):
    layer: Layer
    tiling: Tiling
    strips: Strips
    patch: Patch
    boxes: int
    chunks: int
    keeps_filters: bool
    shared_bytes: int
    resident: int  # blocks on an SM
    turns: int  # how many blocks share the boxes of one set of filters

    @property
    def caches_filters(self) -> bool:
        """Whether they are so few and so narrow that all blocks would queue for the same lines of the L2 cache."""
        is_small = 2 * self.layer.taps * self.layer.channels * self.tiling.columns <= _MOST_CACHED_BYTES
        return self.keeps_filters and is_small and self.layer.channels <= _MOST_CACHED_CHANNELS


def launch_of(layer: Layer, tiling: Tiling, strips: Strips, keeps_filters: bool, gpu: Gpu) -> Launch:
    rows, columns, depth, slices, warps, stages = tiling
    patch, boxes, sums = patch_of(strips, rows), strips.boxes(rows), rows * columns // (32 * warps)
    chunks = -(-layer.channels // (slices * depth)) * layer.taps // len(patch.offsets)
    filter_rows = (chunks if keeps_filters else stages) * slices * len(patch.offsets) * columns
    shared_bytes = 2 * depth * (filter_rows + stages * (slices * patch.size + patch.spare))
    registers = 48 + sums + layer.sums * columns // 4
    for operand in layer.graph.epilogue.operands:  # which wait in registers while the products run
        count = {"scalar": 1, "channel": columns // 4}.get(operand.kind, sums)
        registers += count if operand.is_float32 else count // 2
    resident = gpu.resident_blocks(shared_bytes, -(-registers // 8) * 256 * warps) * (registers <= _MOST_REGISTERS)
    turns = min(boxes, max(1, gpu.sm_count * resident // layer.filter_sets(columns)))
    return Launch(layer, tiling, strips, patch, boxes, chunks, keeps_filters, shared_bytes, resident, turns)


def program(launch: Launch, operands: tuple[str, ...], whole: Framed | None = None) -> Program:
    """With `whole`, it is for that graph, whose plain graph is the layer's."""
    layer, tiling, strips, patch = launch.layer, launch.tiling, launch.strips, launch.patch
    planes = layer.rows if strips.is_flat else strips.planes
    arguments = layer.arguments(operands, tiling.columns, launch.turns) | {
        "strips": (divisor(strips.across), strips.width, divisor(strips.period), planes),
        "boxes": launch.boxes,
        "turns": launch.turns,
        "chunks": launch.chunks,
        "tap_chunks": divisor(-(-layer.channels // (tiling.slices * tiling.depth))),
        "axes": () if strips.is_flat else tuple(map(axis_arguments, strips.axes)),
        **{name.upper(): Constant(getattr(tiling, name)) for name in ("rows", "depth", "stages")},
        "SPANS": Constant(powers_of_two(tiling.columns)),
        "RUNS": Constant(powers_of_two(len(patch.offsets))),
        "PITCH": Constant(strips.pitch),
        "OFFSETS": Constant([[n * patch.size + offset for offset in patch.offsets] for n in range(tiling.slices)]),
        "PARTS": Constant([(*part, patch.size) for part in patch.parts]),
        "PATCH": Constant(tiling.slices * patch.size + patch.spare),
        "CACHED": Constant(launch.caches_filters),
        "KEPT": Constant(launch.chunks * launch.keeps_filters),
    }
    if whole:
        arguments = with_the_frame(arguments, whole)
    registers = min(_MOST_REGISTERS, SM_REGISTERS // (launch.resident * 32 * tiling.warps) // 8 * 8)
    blocks = launch.turns * layer.filter_sets(tiling.columns)
    kernel = triton_kernel("gemm.patches:patch_gemm", blocks, arguments, registers, warps=tiling.warps)
    return layer.program(kernel, launch.turns, "warpgroup_gemm", _WORDS, **tiling._asdict(), pitch=strips.pitch)


def work_of(launch: Launch) -> Work:
    (rows, columns, depth, slices, warps, stages), patch, chunks = launch.tiling, launch.patch, launch.chunks
    filter_sets = launch.layer.filter_sets(columns)
    filters = chunks * slices * len(patch.offsets) * columns
    return Work(
        rows=rows,
        columns=columns,
        warps=warps,
        terms=chunks * slices * len(patch.offsets) * depth,
        depth=depth,
        steps=chunks,
        stages=stages,
        pixel_rows=chunks * slices * patch.size,
        located=0
        if launch.strips.is_flat
        else chunks * sum(max(part[1], 256 * warps // depth) for part in patch.parts),
        filter_rows=0 if launch.keeps_filters else filters,
        kept_rows=filters if launch.keeps_filters and not launch.caches_filters else 0,
        cached_rows=filters if launch.caches_filters else 0,
        tiles=launch.boxes * filter_sets,
        blocks=launch.turns * filter_sets,
        resident=launch.resident,
    )


def _widths(filters: int) -> list[int]:
    """For each number of blocks across the filters, the narrowest that covers them, and the usual ones."""
    narrowest = {-(-filters // columns): columns for columns in reversed(_WIDTHS)}
    return sorted({*narrowest.values(), *(columns for columns in (32, 64, 128) if columns < 1.5 * filters)})


def _chunks(channels: int, taps: int) -> Iterator[tuple[int, int]]:
    """Depths and slices. Several slices make up for few taps, or fit an odd number of channels."""
    for depth in (16, 32, 64):
        slices = -(-channels // depth)
        if depth < max(17, 2 * channels) and (depth > 16 or slices <= 4 or taps > 9):
            yield depth, 1
        if slices == 3 or (taps <= 3 and depth == 64 and 1 < slices <= _MOST_SLICES):
            yield depth, slices
        if taps == 1 and depth == 64 and slices > 3:
            yield depth, 2


def _best_strips(ways: list[Strips], rows: int) -> Strips | None:
    """Those that waste the least, in outputs that are dropped, pixels that are copied twice, and short lines."""

    def waste(strips: Strips) -> float:
        patch = patch_of(strips, rows)
        work = strips.boxes(rows) * (2 * rows + patch.size / patch.phases) * (1 + 0.2 / strips.pitch)
        return work if strips.pitch.bit_count() == 1 else 1.04 * work  # whose compilation serves no other width

    fitting = (each for each in ways if patch_of(each, rows).phases <= _MOST_PHASES and each.boxes(rows) * rows < 2**30)
    return min(fitting, key=waste, default=None)


def launches(layer: Layer, gpu: Gpu) -> Iterator[Launch]:
    """Those that fit."""
    ways = ways_to_cut(layer.graph)
    for rows, warps in _ROWS_AND_WARPS:
        if not (strips := _best_strips(ways, rows)):
            continue
        patch, threads = patch_of(strips, rows), 32 * warps
        widths = [columns for columns in _widths(layer.filters) if rows * columns <= _MOST_SUMS * threads]
        for columns, (depth, slices) in itertools.product(widths, _chunks(layer.channels, len(patch.offsets))):
            pieces = slices * depth // 8
            if (
                pieces * len(patch.offsets) * rows > _MOST_PRODUCTS * threads
                or pieces * patch.size > _MOST_COPIES * threads
            ):
                continue
            for stages in range(1, _MOST_STAGES + 1):
                tiling = Tiling(rows, columns, depth, slices, warps, stages)
                kept = launch_of(layer, tiling, strips, True, gpu)
                if stages > max(kept.chunks, 1 + (kept.boxes > kept.turns)):
                    break
                found = [kept, launch_of(layer, tiling, strips, False, gpu)] if kept.chunks > stages else [kept]
                if found := [each for each in found if each.resident]:
                    yield min(found, key=functools.partial(_estimated_us, gpu)) if found[1:] else found[0]


def _estimated_us(gpu: Gpu, launch: Launch) -> float:
    return estimated_us(launch.layer, work_of(launch), gpu, PATCH_COSTS)


@functools.cache
def _has_gluon() -> bool:
    try:
        return release(importlib.metadata.version("triton")) >= _OLDEST_TRITON
    except importlib.metadata.PackageNotFoundError:  # it has other names, and a compilation says if it is missing
        return True


def offers_in_place(graph: Framed, gpu: Gpu) -> list[Offer]:
    """Those that read and write the slices. A patch goes straight to the tensor cores, and so has no prologue."""
    return offers(Layer(graph.inner, 1), gpu, graph) if fits_in_place(graph) and graph.prologue.is_empty else []


def offers(layer: Layer, gpu: Gpu, whole: Framed | None = None) -> list[Offer]:
    """The tilings that fit the GPU."""
    if gpu.capability != "9.0" or layer.graph.dtype == "float32" or not _has_gluon():
        return []
    return [
        Offer(
            _estimated_us(gpu, launch),
            functools.partial(program, launch, whole=whole),
            (_WORDS, layer.merged, launch.tiling.columns),
        )
        for launch in launches(layer, gpu)
    ]
