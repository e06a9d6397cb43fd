"""The tilings of the Triton kernel that gathers each tap's pixels, and its launches."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ...hardware import Gpu
from ...ops.conv.axis import Axis, spatial_axes
from ...ops.conv.graph import Convolution
from ...ops.framed.graph import Framed
from ...ops.triton_kernel import Constant, triton_kernel
from ...program import Program
from .estimate import GATHERING_COSTS, Work, estimated_us
from .in_place import fits_in_place, with_the_frame
from .layer import Layer, axis_arguments
from .offers import Offer

_WORDS = "gathering GEMM (tile={rows}x{columns}x{depth}, warps={warps}, stages={stages}, groups={groups})"
_IN_FLOAT32, _WITH_A_PROLOGUE = 1.2, (1.2, 2.0)  # how much longer it takes; the latter with one tap, and with several
_BARRIER_BYTES = 128  # which some GPUs' products need


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int  # in 16-bit elements
    warps: int
    stages: int

    @property
    def sums(self) -> int:
        """Those of a thread."""
        return self.rows * self.columns // (32 * self.warps)


# They are few, so that one compilation serves many layers.
TILINGS = (
    *(Tiling(128, columns, depth, 4, 3) for columns in (16, 32, 64) for depth in (32, 64)),
    *(Tiling(128, 128, depth, 8, 3) for depth in (32, 64)),
    *(Tiling(64, columns, depth, 4, 4) for columns in (32, 64, 128) for depth in (32, 64)),
    Tiling(64, 32, 128, 4, 4),
    Tiling(32, 32, 128, 4, 5),
    Tiling(16, 32, 128, 4, 6),
)


def shared_bytes(graph: Convolution, tiling: Tiling, whole: Framed | None = None) -> int:
    """The most that Triton takes: for its stages, or to rearrange the sums. It stages a prologue's operands too."""
    operands = [each for each in whole.prologue.operands if each.kind in ("sample", "element")] if whole else []
    pixels = tiling.rows * (1 + sum(1 + each.is_float32 for each in operands))
    stages = tiling.stages + (graph.dtype == "float32" or bool(whole and not whole.prologue.is_empty))  # a changed copy
    staged = 2 * stages * (pixels + tiling.columns) * tiling.depth
    return max(staged, 4 * tiling.rows * tiling.columns) + _BARRIER_BYTES


def _axes(graph: Convolution) -> list[Axis]:
    """From the width outwards, without the outer ones that take each pixel as it is. They are like the batch."""
    axes = spatial_axes(graph)[::-1]
    while axes and axes[-1] == Axis(axes[-1].inputs, 1, axes[-1].inputs):
        axes.pop()
    return axes


def program(layer: Layer, tiling: Tiling, operands: tuple[str, ...], whole: Framed | None = None) -> Program:
    """With `whole`, it is for that graph, whose plain graph is the layer's."""
    graph, tiling = layer.graph, tiling._replace(depth=2 * tiling.depth // layer.graph.result.itemsize)
    parts = -(-layer.rows // tiling.rows)
    arguments = layer.arguments(operands, tiling.columns, parts) | {
        "rows": layer.rows,
        "taps": layer.taps,
        "axes": tuple(map(axis_arguments, _axes(graph))),
        "ROWS": Constant(tiling.rows),
        "DEPTH": Constant(tiling.depth),
    }
    if whole:
        arguments = with_the_frame(arguments, whole)
    kernel = triton_kernel(
        "gemm.gathering:gathering_gemm",
        _blocks(layer, tiling),
        arguments,
        warps=tiling.warps,
        stages=tiling.stages,
        tf32=graph.dtype == "float32",
    )
    return layer.program(kernel, parts, "implicit_gemm", _WORDS, **tiling._asdict())


def _blocks(layer: Layer, tiling: Tiling) -> int:
    return -(-layer.rows // tiling.rows) * layer.filter_sets(tiling.columns)


def work_of(layer: Layer, tiling: Tiling, gpu: Gpu, whole: Framed | None = None) -> Work:
    graph, blocks = layer.graph, _blocks(layer, tiling)
    steps = -(-layer.taps * layer.channels * graph.result.itemsize // (2 * tiling.depth))
    registers = 40 + tiling.sums * (2 + graph.epilogue.count("element") + layer.sums) // 2
    return Work(
        **tiling._asdict(),
        terms=steps * tiling.depth,
        steps=steps,
        pixel_rows=steps * tiling.rows,
        located=steps * tiling.rows * bool(_axes(graph)),
        filter_rows=steps * tiling.columns // layer.merged,
        kept_rows=0,
        cached_rows=0,
        tiles=blocks,
        blocks=blocks,
        resident=gpu.resident_blocks(shared_bytes(graph, tiling, whole), min(255, registers) * 32 * tiling.warps),
    )


def offers(layer: Layer, gpu: Gpu, whole: Framed | None = None) -> Iterator[Offer]:
    """The tilings that fit the GPU."""
    for tiling in TILINGS:
        if (work := work_of(layer, tiling, gpu, whole)).steps == 1:  # fewer stages leave room for more blocks
            work = work_of(layer, tiling := tiling._replace(stages=2), gpu, whole)
        if work.resident and (tiling.columns <= 32 or tiling.columns < 2 * layer.filters):
            time_us = estimated_us(layer, work, gpu, GATHERING_COSTS)
            time_us *= _IN_FLOAT32 if layer.graph.dtype == "float32" else 1
            time_us *= _WITH_A_PROLOGUE[layer.taps > 1] if whole and not whole.prologue.is_empty else 1
            yield Offer(time_us, partial(program, layer, tiling, whole=whole), (_WORDS, layer.merged))


def offers_in_place(graph: Framed, gpu: Gpu) -> list[Offer]:
    """Those whose one kernel reads and writes the slices, and applies the prologue.

    They merge no groups, since only a packed result can be mended.
    """
    return (
        list(offers(Layer(graph.inner, 1), gpu, graph)) if fits_in_place(graph) and float(gpu.capability) >= 8 else []
    )
