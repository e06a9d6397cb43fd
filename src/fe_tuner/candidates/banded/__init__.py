"""Large depthwise and single-channel filters on the tensor cores, as products with banded matrices."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeGuard

from ...hardware import Gpu
from ...ops.conv.axis import Axis, spatial_axes
from ...ops.conv.graph import Convolution
from ...ops.cuda_epilogue import fused_source
from ...ops.kernel import HEADERS, Kernel
from ...ops.tensor import is_fp8
from ...program import Choice, Program
from ...search.options import Options
from ...search.source import Candidate, Context, Source

_CONVOLVE = (HEADERS / "warps.cuh", Path(__file__).with_name("convolve.cu"))
_MOST_CANDIDATES, _PROMISE, _EACH_PLACE = 8, 2.1, 0.85
_NARROWEST, _WIDEST = 5, 130  # of a filter's row, in pixels
_FEWEST_TAPS_IF_LAST = 81  # a channel of a channels-last tensor is slow to gather


class Tiling(NamedTuple):
    """A warp has 16 rows of outputs, and a column tile 8 columns."""

    row_warps: int
    column_warps: int
    column_tiles: int

    @property
    def rows(self) -> int:
        return 16 * self.row_warps

    @property
    def columns(self) -> int:
        return 8 * self.column_warps * self.column_tiles


class Launch(NamedTuple):
    tiling: Tiling
    band_pieces: int  # of 16 bytes: the inputs that a column tile needs of one row
    patch_pieces: int
    row_blocks: int
    column_blocks: int
    shared_bytes: int
    estimated_cycles: float


def _has_kernels(graph: object) -> TypeGuard[Convolution]:
    if not isinstance(graph, Convolution) or graph.op == "conv_wgrad" or is_fp8(graph.dtype):
        return False
    if (graph.channels, graph.filters, *set(graph.stride)) != (1, 1, 1) or len(graph.stride) > 2:
        return False
    width, fits = _axes(graph)[1], max(tensor.span for tensor in graph.tensors) < 2**31
    is_gathered = graph.layout == "nhwc" and graph.groups > 1
    is_large = math.prod(graph.filter_shape[2:]) >= (_FEWEST_TAPS_IF_LAST if is_gathered else 0)
    return fits and is_large and width.taps >= _NARROWEST and width.patch(1) <= _WIDEST


def _axes(graph: Convolution) -> list[Axis]:
    """Height and width."""
    return spatial_axes(graph)[1:] if graph.op == "conv" else [a.flipped() for a in spatial_axes(graph)[1:]]


def _vectors(graph: Convolution) -> tuple[int, int]:
    """How many pixels of a row are read at once, and how many must lead the padding for that."""
    width, is_gathered = _axes(graph)[1], graph.layout == "nhwc" and graph.groups > 1
    count = 1 if is_gathered else math.gcd(width.inputs, 16 // graph.inputs[0].itemsize)
    return count, -width.padding % count


def _launches(graph: Convolution, gpu: Gpu) -> Iterator[Launch]:
    (height, width), itemsize = _axes(graph), graph.inputs[0].itemsize
    band_pieces, tile_pieces = -(-(width.patch(8) + _vectors(graph)[1]) * itemsize // 16), itemsize // 2
    evened = {-(-width.evened(8 * most) // 8) for most in (4, 8, 12)}
    for tiling in itertools.starmap(Tiling, itertools.product((1, 2, 4, 8), (1, 2), evened)):
        warps, own_pieces = (
            tiling.row_warps * tiling.column_warps,
            (tiling.column_tiles - 1) * tile_pieces + band_pieces,
        )
        patch_pieces = (tiling.column_warps - 1) * tiling.column_tiles * tile_pieces + own_pieces + own_pieces % 2
        patch_rows, band_words = tiling.rows + height.patch(1) - 1, band_pieces * 16 // itemsize + 8
        shared_bytes = patch_rows * 16 * (patch_pieces | 1) + 4 * height.taps * band_words
        if warps > 8 or not (resident := min(gpu.resident_blocks(shared_bytes), 24 // warps)):
            continue
        counts = (-(-height.outputs // tiling.rows), -(-width.outputs // tiling.columns))
        if len(graph.stride) == 1:
            counts = (-(-width.outputs // (tiling.rows * tiling.columns)), 1)
        products = tiling.column_tiles * band_pieces / 2
        loads, words = 2 * own_pieces + band_pieces, patch_rows * patch_pieces * 4
        busy = warps * height.taps * (1.6 * products + 0.6 * loads) + 0.2 * (words + height.taps * band_words)
        alone = 1500 + 4 * words / warps + height.taps * (8 * products + 40)
        on_an_sm = -(-math.prod(counts) * graph.image_shape[0] * graph.groups // gpu.sm_count)
        cycles = math.hypot(on_an_sm * busy, max(1, on_an_sm / resident) * alone)
        yield Launch(tiling, band_pieces, patch_pieces, *counts, shared_bytes, cycles)


def _program(graph: Convolution, launch: Launch) -> Program:
    (height, width), tiling = _axes(graph), launch.tiling
    constants = {name.upper(): value for name, value in tiling._asdict().items()}
    for name in ("band_pieces", "patch_pieces", "row_blocks", "column_blocks"):
        constants[name.upper()] = getattr(launch, name)
    constants |= zip(("INPUT_HEIGHT", "TAP_ROWS", "OUTPUT_HEIGHT"), height)
    constants |= zip(("INPUT_WIDTH", "TAP_COLUMNS", "OUTPUT_WIDTH"), width)
    constants |= {"ABOVE": f"({height.padding})", "ROW_DILATION": height.dilation}
    constants |= {"BEFORE": f"({width.padding})", "DILATION": width.dilation}
    constants |= zip(("READ_AT_ONCE", "LEAD"), _vectors(graph))
    flags = {"FOLDED": len(graph.stride) == 1, "FLIPPED": graph.op != "conv", "CHANNELS_LAST": graph.layout == "nhwc"}
    constants |= {name: int(flag) for name, flag in flags.items()}
    kernel = Kernel(
        "banded_filter",
        fused_source(graph, *_CONVOLVE, **constants),
        graph.tensor_names,
        launch.row_blocks * launch.column_blocks * graph.image_shape[0] * graph.groups,
        32 * tiling.row_warps * tiling.column_warps,
        shared_bytes=launch.shared_bytes,
        may_start_early=True,
        tf32=graph.dtype == "float32",
    )
    sizes = {name: getattr(tiling, name) for name in ("rows", "columns", "row_warps", "column_warps")}
    choice = Choice.of("banded", "banded matrix (tile={rows}x{columns}, warps={row_warps}x{column_warps})", **sizes)
    return Program((kernel,), choices=(choice,), spreads_nonfinite=True)


def programs(graph: object, gpu: Gpu) -> Iterator[Program]:
    """A program for each tiling that fits the GPU, the most promising first."""
    if _has_kernels(graph) and float(gpu.capability) >= 8:
        for launch in sorted(_launches(graph, gpu), key=lambda launch: (launch.estimated_cycles, launch.tiling)):
            yield _program(graph, launch)


class Banded(Source):
    name, version = "banded", 1

    def applies(self, graph: object, options: Options) -> bool:
        return _has_kernels(graph) and options.forms and (options.tf32 or graph.dtype != "float32")

    def candidates(self, context: Context) -> Iterator[Candidate]:
        for place, program in zip(range(_MOST_CANDIDATES), programs(context.graph, context.bench.gpu())):
            yield Candidate(program, _PROMISE * _EACH_PLACE**place)


SOURCE = Banded()
