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
from .estimate import Tile, estimated_us
from .in_place import fits_in_place, with_the_frame
from .layer import Layer, axis_arguments, layers
from .offers import Offer

_WORDS = "gathering GEMM (tile={rows}x{columns}x{depth}, warps={warps}, stages={stages}, groups={groups})"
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


def shared_bytes(graph: Convolution, tiling: Tiling) -> int:
    """The most that Triton takes: for its stages, or to rearrange the sums."""
    stages = tiling.stages + (graph.dtype == "float32")  # the rounded copy
    staged = 2 * stages * (tiling.rows + tiling.columns) * tiling.depth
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
    arguments = layer.arguments(operands, tiling.columns) | {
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
    return layer.program(kernel, _WORDS, **tiling._asdict())


def _blocks(layer: Layer, tiling: Tiling) -> int:
    return -(-layer.rows // tiling.rows) * layer.column_blocks(tiling.columns) * layer.sets


def _offers(layer: Layer, gpu: Gpu, whole: Framed | None = None) -> Iterator[Offer]:
    graph, terms = layer.graph, layer.taps * layer.channels
    for tiling in TILINGS:
        depth = 2 * tiling.depth // graph.result.itemsize
        steps = -(-terms // depth)
        tiling = tiling._replace(stages=2) if steps == 1 else tiling  # which leaves room for more blocks
        registers = 40 + tiling.sums * (2 + graph.epilogue.count("element")) // 2
        resident = gpu.resident_blocks(shared_bytes(graph, tiling), min(255, registers) * 32 * tiling.warps)
        if resident and (tiling.columns <= 32 or tiling.columns < 2 * layer.filters):
            loaded = (tiling.rows + min(tiling.columns, layer.filters) / layer.merged) * terms
            waits = 1 + (steps - 1) / (tiling.stages - 1) / 2
            tile = Tile(tiling.rows, tiling.columns, steps * depth, steps, loaded, depth, waits)
            time_us = estimated_us(layer, gpu, tile, _blocks(layer, tiling), resident)
            yield Offer(time_us, partial(program, layer, tiling, whole=whole))


def offers(graph: Convolution, gpu: Gpu) -> list[Offer]:
    """The tilings that fit the GPU, the cheapest first."""
    return sorted((each for layer in layers(graph) for each in _offers(layer, gpu)), key=lambda each: each.estimated_us)


def programs_in_place(graph: Framed, gpu: Gpu) -> list[Program]:
    """Programs of one kernel, which reads and writes the slices and applies the prologue. The cheapest come first.

    They merge no groups, since only a packed result can be mended. No search asks for them until they are timed.
    """
    if not fits_in_place(graph) or float(gpu.capability) < 8:
        return []
    found = sorted(_offers(Layer(graph.inner, 1), gpu, graph), key=lambda each: each.estimated_us)
    return [offer.program(graph.inner.tensor_names) for offer in found]
