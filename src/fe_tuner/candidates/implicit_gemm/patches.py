"""The tilings of the Gluon kernel that copies each patch once, and its launches."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...hardware import SM_REGISTERS, Gpu
from ...ops.conv.axis import Axis, spatial_axes
from ...ops.conv.graph import Convolution
from ...ops.triton_kernel import Constant, divisor, triton_kernel
from ...program import Program
from .estimate import Tile, estimated_us
from .layer import Layer, axis_arguments, layers
from .offers import HOPELESS_FOR_WARPGROUPS, Offer

_WORDS = (
    "patch GEMM (tile={rows}x{columns}x{depth}, slices={slices}, warps={warps}, stages={stages}, pitch={pitch}, "
    "groups={groups})"
)
_ROWS_AND_WARPS = ((64, 4), (128, 4), (128, 8), (256, 8))
_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 128, 144, 160, 192)  # each is one power of two, or the sum of two
_PITCHES = (8, 16, 32, 64)
_MOST_PRODUCTS, _MOST_COPIES = 200, 24  # for one thread in one step, which is unrolled
_MOST_SUMS, _MOST_REGISTERS = 96, 248  # for a thread
_MOST_SLICES, _MOST_PHASES = 4, 4
_ALIGNED_ROWS = 8  # after which the swizzle repeats


class Tiling(NamedTuple):
    """`kernels/gemm/patches.py` says what these mean."""

    rows: int
    columns: int
    depth: int
    slices: int
    warps: int
    stages: int
    pitch: int

    @property
    def chunk(self) -> int:
        return self.depth * self.slices

    @property
    def sums(self) -> int:
        """Those of a thread."""
        return self.rows * self.columns // (32 * self.warps)


def _reach(axis: Axis) -> int:
    """In pixels of one phase."""
    return (axis.taps - 1) * axis.dilation // axis.stride


def _powers_of_two(total: int) -> list[tuple[int, int]]:
    """The start and the size of each of the runs that make up `total`."""
    sizes = [2**bit for bit in reversed(range(total.bit_length())) if total >> bit & 1]
    return list(zip(itertools.accumulate(sizes, initial=0), sizes))


def _flat(pixels: int) -> tuple[Axis, ...]:
    """The axes of a layer that takes each pixel as it is."""
    return Axis(), Axis(pixels, 1, pixels)


@functools.lru_cache(maxsize=16)
def _axes(graph: Convolution) -> tuple[Axis, ...]:
    """The width, the height and any depth. A lone axis is a height, so that its strip has no edges."""
    own = [axis for axis in spatial_axes(graph)[::-1] if axis != Axis()]
    if all(axis == Axis(axis.inputs, 1, axis.inputs) for axis in own):
        return _flat(graph.product_sizes[0])
    return (*[Axis()] * (2 - len(own)), *own)


class Patch(NamedTuple):
    """How one slice of a patch lies in shared memory: phase after phase, in pixels."""

    offsets: tuple[int, ...]  # of each tap in a plane
    parts: tuple[tuple[int, ...], ...]  # each copy's start and size, its start in its phase, and that phase
    phases: int
    size: int
    spare: int  # past the last whole line, where only outputs that are dropped reach


@functools.lru_cache(maxsize=256)
def _patch(axes: tuple[Axis, ...], rows: int, pitch: int) -> Patch:
    across, down = ([divmod(tap * axis.dilation, axis.stride) for tap in range(axis.taps)] for axis in axes[:2])
    taps = [((high, wide), line * pitch, column) for line, high in down for column, wide in across]
    starts, parts, size = {}, [], 0
    for phase in dict.fromkeys(phase for phase, _, _ in taps):
        pixels = rows + _aligned(max(line for own, line, _ in taps if own == phase))
        parts += [(size + first, count, first, *phase) for first, count in _powers_of_two(pixels)]
        starts[phase], size = size, size + pixels
    offsets = tuple(starts[phase] + line + column for phase, line, column in taps)
    return Patch(offsets, tuple(parts), len(starts), size, _aligned(max(0, max(offsets) + rows - size)))


class Launch(NamedTuple):
    layer: Layer
    tiling: Tiling
    keeps_filters: bool

    @property
    def axes(self) -> tuple[Axis, ...]:
        return _axes(self.layer.graph)

    @property
    def patch(self) -> Patch:
        return _patch(self.axes, self.tiling.rows, self.tiling.pitch)

    @property
    def patch_rows(self) -> int:
        """Those of all slices."""
        return self.tiling.slices * self.patch.size + self.patch.spare

    @property
    def products(self) -> int:
        """Those of one step."""
        return self.tiling.slices * len(self.patch.offsets)

    @property
    def period(self) -> int:
        """The lines from plane to plane. The padding before one plane also serves as that after the last."""
        down = self.axes[1]
        spanned, filled = down.outputs + _reach(down), -(-(down.padding + down.inputs) // down.stride)
        return max(down.outputs, min(spanned, max(filled, spanned - down.padding // down.stride)))

    @property
    def planes(self) -> int:
        return self.layer.rows // (self.axes[0].outputs * self.axes[1].outputs)

    @property
    def strip_width(self) -> int:
        """In outputs."""
        return self.tiling.pitch - _reach(self.axes[0])

    @property
    def strips(self) -> int:
        return -(-self.axes[0].outputs // self.strip_width)

    @property
    def boxes(self) -> int:
        lines = (self.planes - 1) * self.period + self.axes[1].outputs
        return self.strips * -(-lines * self.tiling.pitch // self.tiling.rows)

    @property
    def tap_chunks(self) -> int:
        return -(-self.layer.channels // self.tiling.chunk)

    @property
    def chunks(self) -> int:
        return self.tap_chunks * self.layer.taps // len(self.patch.offsets)

    @property
    def slots(self) -> int:
        return self.chunks if self.keeps_filters else self.tiling.stages

    @property
    def filter_sets(self) -> int:
        return self.layer.sets * self.layer.column_blocks(self.tiling.columns)

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        return 2 * tiling.depth * (self.slots * self.products * tiling.columns + tiling.stages * self.patch_rows)

    def resident(self, gpu: Gpu) -> int:
        tiling, held = self.tiling, 0
        for operand in self.layer.graph.epilogue.operands:
            count = {"scalar": 1, "channel": tiling.columns // 4}.get(operand.kind, tiling.sums)
            held += count if operand.is_float32 else count // 2
        return gpu.resident_blocks(self.shared_bytes, _aligned(48 + tiling.sums + held) * 32 * tiling.warps)

    def registers(self, gpu: Gpu) -> int:
        """The most that a thread may have if all blocks are to be resident at once."""
        return min(_MOST_REGISTERS, SM_REGISTERS // (self.resident(gpu) * 32 * self.tiling.warps) // 8 * 8)

    def turns(self, gpu: Gpu) -> int:
        """How many blocks share the boxes of one set of filters."""
        return min(self.boxes, max(1, gpu.sm_count * self.resident(gpu) // self.filter_sets))


def _aligned(pixels: int) -> int:
    return -(-pixels // _ALIGNED_ROWS) * _ALIGNED_ROWS


def program(launch: Launch, gpu: Gpu, operands: tuple[str, ...]) -> Program:
    layer, tiling, turns = launch.layer, launch.tiling, launch.turns(gpu)
    patch, is_flat = launch.patch, launch.axes == _flat(layer.rows)
    arguments = layer.arguments(operands, tiling.columns) | {
        "strips": (divisor(launch.strips), launch.strip_width, divisor(launch.period), layer.rows if is_flat else launch.planes),
        "boxes": launch.boxes,
        "turns": turns,
        "chunks": launch.chunks,
        "tap_chunks": divisor(launch.tap_chunks),
        "axes": () if is_flat else tuple(map(axis_arguments, launch.axes)),
        **{name.upper(): Constant(getattr(tiling, name)) for name in ("rows", "depth", "pitch", "stages")},
        "SPANS": Constant(_powers_of_two(tiling.columns)),
        "RUNS": Constant(_powers_of_two(len(patch.offsets))),
        "FENCE": Constant(True),
        "OFFSETS": Constant([[n * patch.size + offset for offset in patch.offsets] for n in range(tiling.slices)]),
        "PARTS": Constant([(*part, patch.size) for part in patch.parts]),
        "PATCH": Constant(launch.patch_rows),
        "KEPT": Constant(launch.chunks * launch.keeps_filters),
    }
    blocks = turns * launch.filter_sets
    kernel = triton_kernel("gemm.patches:patch_gemm", blocks, arguments, launch.registers(gpu), warps=tiling.warps)
    return layer.program(kernel, _WORDS, **tiling._asdict())


def _widths(filters: int) -> list[int]:
    """For each number of blocks across the filters, the narrowest that covers them."""
    narrowest = {-(-filters // columns): columns for columns in reversed(_WIDTHS)}
    return sorted({*narrowest.values(), *(columns for columns in (32, 64, 128) if columns < 1.5 * filters)})


def _chunks(channels: int, taps: int) -> Iterator[tuple[int, int]]:
    """Depths and slices. Several slices make up for few taps."""
    for depth in (16, 32, 64):
        slices = -(-channels // depth)
        if depth == 16 or depth < 2 * channels:
            yield depth, 1
        if taps <= 3 and 1 < slices <= _MOST_SLICES and (depth == 64 or slices % 2):
            yield depth, slices
        if taps == 1 and depth == 64 and slices > 3:
            yield depth, 2


def launches(layer: Layer, gpu: Gpu) -> Iterator[Launch]:
    """Those that fit. Each has its best pitch, and keeps its filters if there is room."""
    axes = _axes(layer.graph)
    pitches = [pitch for pitch in _PITCHES if pitch > _reach(axes[0])] if axes[0] != Axis() else [1]
    chunks = _chunks(layer.channels, axes[0].taps * axes[1].taps)
    for (rows, warps), columns, chunk, stages in itertools.product(_ROWS_AND_WARPS, _widths(layer.filters), chunks, (1, 2, 3, 4)):
        fitting = [
            launch
            for pitch, keeps in itertools.product(pitches, (True, False))
            if _fits(launch := Launch(layer, Tiling(rows, columns, *chunk, warps, stages, pitch), keeps), gpu)
        ]
        if fitting:
            yield min(fitting, key=functools.partial(_estimated_us, gpu))


def _fits(launch: Launch, gpu: Gpu) -> bool:
    rows, _, depth, _, warps, stages, _ = launch.tiling
    is_short = launch.products * rows * depth <= _MOST_PRODUCTS * 256 * warps
    is_short &= launch.patch_rows * depth <= _MOST_COPIES * 256 * warps and launch.patch.phases <= _MOST_PHASES
    has_slots = launch.keeps_filters or launch.chunks > launch.slots
    return (
        launch.tiling.sums <= _MOST_SUMS
        and is_short
        and has_slots
        and launch.resident(gpu) > 0
        and launch.boxes * rows < 2**30
        and stages <= max(launch.chunks, min(2, -(-launch.boxes // launch.turns(gpu))))
    )


def _estimated_us(gpu: Gpu, launch: Launch) -> float:
    tiling, chunks = launch.tiling, launch.chunks
    depth, boxes_each = chunks * launch.products * tiling.depth, launch.boxes / launch.turns(gpu)
    filters = depth * tiling.columns / launch.layer.merged / (boxes_each if launch.keeps_filters else 1)
    waits = max(1 / boxes_each, chunks / tiling.stages**2)
    loaded = chunks * launch.patch_rows * tiling.depth + filters
    tile = Tile(tiling.rows, tiling.columns, depth, chunks, loaded, tiling.chunk, waits)
    return estimated_us(launch.layer, gpu, tile, launch.boxes * launch.filter_sets, launch.resident(gpu))


def offers(graph: Convolution, gpu: Gpu) -> list[Offer]:
    """The tilings that fit the GPU, the cheapest first."""
    if gpu.capability != "9.0" or graph.dtype == "float32":
        return []
    found = [
        Offer(_estimated_us(gpu, launch), functools.partial(program, launch, gpu), HOPELESS_FOR_WARPGROUPS)
        for layer in layers(graph)
        for launch in launches(layer, gpu)
    ]
    return sorted(found, key=lambda offer: offer.estimated_us)
