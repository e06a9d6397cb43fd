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

_WORDS = "patch GEMM (tile={rows}x{columns}x{chunk}, warps={warps}, stages={stages}, pitch={pitch}, groups={groups})"
_ROWS_AND_WARPS = ((64, 4), (128, 4), (256, 8))
_PITCHES = (8, 16, 32, 64)
_MOST_PRODUCTS, _MOST_COPIES = 200, 24  # for one thread in one step, which is unrolled
_MOST_SUMS, _MOST_REGISTERS = 64, 248  # for a thread
_ALIGNED_ROWS = 8  # after which the swizzle repeats


class Tiling(NamedTuple):
    """`kernels/gemm/patches.py` says what these mean."""

    rows: int
    columns: int
    chunk: int
    warps: int
    stages: int
    pitch: int

    @property
    def sums(self) -> int:
        """Those of a thread."""
        return self.rows * self.columns // (32 * self.warps)


def _reach(axis: Axis) -> int:
    return (axis.taps - 1) * axis.dilation


@functools.lru_cache(maxsize=16)
def _axes(graph: Convolution) -> list[Axis]:
    """The width, the height and any depth. A lone axis is a height, so that its strip has no edges."""
    own = [axis for axis in spatial_axes(graph)[::-1] if axis != Axis()]
    return [Axis()] * (2 - len(own)) + own


class Launch(NamedTuple):
    layer: Layer
    tiling: Tiling
    keeps_filters: bool

    @property
    def axes(self) -> list[Axis]:
        return _axes(self.layer.graph)

    @property
    def offsets(self) -> list[int]:
        """Of each tap in a plane, in pixels of a strip."""
        across, down = ([tap * axis.dilation for tap in range(axis.taps)] for axis in self.axes[:2])
        return [line * self.tiling.pitch + column for line in down for column in across]

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The first pixel and the size of each copy. Only outputs that are dropped reach past the last whole line."""
        pixels = self.tiling.rows + _aligned(_reach(self.axes[1]) * self.tiling.pitch)
        sizes = [2**bit for bit in reversed(range(pixels.bit_length())) if pixels >> bit & 1]
        return list(zip(itertools.accumulate(sizes, initial=0), sizes))

    @property
    def patch(self) -> int:
        return _aligned(self.tiling.rows + self.offsets[-1])

    @property
    def period(self) -> int:
        """The lines from plane to plane. The padding before one plane also serves as that after the last."""
        down = self.axes[1]
        spanned = down.outputs + _reach(down)
        return max(down.outputs, min(spanned, max(down.padding + down.inputs, spanned - down.padding)))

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
        return self.tap_chunks * self.layer.taps // len(self.offsets)

    @property
    def slots(self) -> int:
        return self.chunks if self.keeps_filters else self.tiling.stages

    @property
    def filter_sets(self) -> int:
        return self.layer.sets * self.layer.column_blocks(self.tiling.columns)

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        return 2 * tiling.chunk * (self.slots * len(self.offsets) * tiling.columns + tiling.stages * self.patch)

    def resident(self, gpu: Gpu) -> int:
        registers = 64 + self.tiling.sums + 16 * (not self.keeps_filters)
        return gpu.resident_blocks(self.shared_bytes, registers * 32 * self.tiling.warps)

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
    arguments = layer.arguments(operands, tiling.columns) | {
        "strips": (divisor(launch.strips), launch.strip_width, divisor(launch.period), launch.planes),
        "boxes": launch.boxes,
        "turns": divisor(turns),
        "chunks": divisor(launch.chunks),
        "tap_chunks": divisor(launch.tap_chunks),
        "axes": tuple(map(axis_arguments, launch.axes)),
        **{name.upper(): Constant(getattr(tiling, name)) for name in ("rows", "chunk", "pitch", "stages")},
        **{name.upper(): Constant(getattr(launch, name)) for name in ("offsets", "parts", "patch")},
        "KEPT": Constant(launch.chunks * launch.keeps_filters),
    }
    blocks = turns * launch.filter_sets
    kernel = triton_kernel("gemm.patches:patch_gemm", blocks, arguments, launch.registers(gpu), warps=tiling.warps)
    return layer.program(kernel, _WORDS, **tiling._asdict())


def _launches(layer: Layer, axes: list[Axis], gpu: Gpu) -> Iterator[Launch]:
    """Those that fit. Each has its best pitch, and keeps its filters if there is room."""
    pitches = [pitch for pitch in _PITCHES if pitch > _reach(axes[0])] if axes[0] != Axis() else [1]
    widths = [
        columns for columns in (16, 32, 64, 128) if columns == 16 or layer.filters / 16 < columns < 2 * layer.filters
    ]
    depths = [chunk for chunk in (16, 32, 64) if chunk == 16 or chunk < 2 * layer.channels]
    for (rows, warps), columns, chunk, stages in itertools.product(_ROWS_AND_WARPS, widths, depths, (1, 2)):
        fitting = [
            launch
            for pitch, keeps in itertools.product(pitches, (True, False))
            if _fits(launch := Launch(layer, Tiling(rows, columns, chunk, warps, stages, pitch), keeps), gpu)
        ]
        if fitting:
            yield min(fitting, key=functools.partial(_estimated_us, gpu))


def _fits(launch: Launch, gpu: Gpu) -> bool:
    rows, _, chunk, warps, _, _ = launch.tiling
    is_short = len(launch.offsets) * rows * chunk <= _MOST_PRODUCTS * 256 * warps
    is_short &= launch.patch * chunk <= _MOST_COPIES * 256 * warps
    has_slots = launch.keeps_filters or launch.chunks > launch.slots
    return (
        launch.tiling.sums <= _MOST_SUMS
        and is_short
        and has_slots
        and launch.resident(gpu) > 0
        and launch.boxes * rows < 2**30
    )


def _estimated_us(gpu: Gpu, launch: Launch) -> float:
    tiling, chunks = launch.tiling, launch.chunks
    depth, boxes_each = chunks * len(launch.offsets) * tiling.chunk, launch.boxes / launch.turns(gpu)
    filters = depth * tiling.columns / launch.layer.merged / (boxes_each if launch.keeps_filters else 1)
    waits = max(1 / boxes_each, chunks / tiling.stages**2)
    tile = Tile(
        tiling.rows, tiling.columns, depth, chunks, chunks * launch.patch * tiling.chunk + filters, tiling.chunk, waits
    )
    return estimated_us(launch.layer, gpu, tile, launch.boxes * launch.filter_sets, launch.resident(gpu))


def offers(graph: Convolution, gpu: Gpu) -> list[Offer]:
    """The tilings that fit the GPU, the cheapest first. A plane must have several taps, and no stride."""
    axes = _axes(graph)
    suits = axes[0].stride == axes[1].stride == 1 and axes[0].taps * axes[1].taps > 1
    if not suits or gpu.capability != "9.0" or graph.dtype == "float32":
        return []
    found = [
        Offer(_estimated_us(gpu, launch), functools.partial(program, launch, gpu), HOPELESS_FOR_WARPGROUPS)
        for layer in layers(graph)
        for launch in _launches(layer, axes, gpu)
    ]
    return sorted(found, key=lambda offer: offer.estimated_us)
