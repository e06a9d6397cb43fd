"""What a kernel in `kernels/gemm/` should cost, and what cuDNN should on the same scale."""

import functools
import math
import re
from typing import NamedTuple

from ...fusion import to_source
from ...hardware import Gpu
from ...ops.conv.graph import Convolution
from ...ops.framed.graph import Framed
from ...ops.limits import bytes_moved
from ...ops.summed.graph import Summed
from ...program import Program
from .layer import Layer

_CYCLES_PER_US, _BYTES_PER_US, _MULTIPLIES_PER_US = 1750, 3.5e6, 3.5e8  # of a Hopper GPU; only their proportions matter
_LAUNCH_US = 1.2
_CUDNN_IN_FLOAT32 = 1.35  # how much longer it takes than its bytes and products say


class Work(NamedTuple):
    """What one tile of the result takes. A row of pixels or filters is `depth` channels, counted in 16 bits."""

    rows: int
    columns: int
    warps: int
    terms: int  # of a sum, with those that only fill it up
    depth: int
    steps: int  # each ends at a barrier
    stages: int
    pixel_rows: int  # that it copies
    located: int  # how many of those need their place in the image worked out
    filter_rows: int
    kept_rows: int  # of filters, which a block copies once for all its tiles
    cached_rows: int  # the same, through the L1 cache
    tiles: int
    blocks: int
    resident: int  # blocks on an SM


class Costs(NamedTuple):
    """Factors and times, the latter in an SM's cycles."""

    product: float  # for each cycle that the tensor cores need at best
    copy: float  # for 16 bytes
    row: float  # for each that is copied
    locating: float  # for a warp's rows
    step: float  # for a warp
    tile: float  # for a warp
    operation: float  # of an epilogue, for a warp
    store: float  # for 16 bytes
    load_latency: float
    step_latency: float
    tile_latency: float
    serial: float  # the share of its instructions' time that a tile waits
    kept: float  # for a row of filters
    cached: float
    memory: float  # for each cycle that it needs at best
    overlap: float  # the power of the norm that adds up the units' times. With 1, none overlap


# Fitted to 1,800 times of 63 layers on an H200.
PATCH_COSTS = Costs(
    product=0.66,
    copy=0.036,
    row=0.59,
    locating=4.1,
    step=19,
    tile=11,
    operation=0.17,
    store=0.18,
    load_latency=420,
    step_latency=100,
    tile_latency=180,
    serial=0.058,
    kept=0.91,
    cached=0.23,
    memory=0.41,
    overlap=1.2,
)
GATHERING_COSTS = Costs(
    product=0.52,
    copy=0.05,
    row=0.042,
    locating=4.5,
    step=18,
    tile=57,
    operation=0.16,
    store=0.071,
    load_latency=62,
    step_latency=45,
    tile_latency=570,
    serial=0.36,
    kept=2,
    cached=0.3,
    memory=0.47,
    overlap=1,
)


class _Totals(NamedTuple):
    memory_us: float
    passes: int  # how many tensors of the result's size the epilogue reads or writes
    operations: int  # roughly, for each output


@functools.lru_cache(maxsize=16)
def _totals(graph: Convolution) -> _Totals:
    operations = 2 + len(re.findall(r" [-+*/<>] |tl\.(?!cast|float|Prop)", to_source.triton(graph.epilogue)))
    passes = len(graph.outputs) + graph.epilogue.count("element")
    return _Totals(bytes_moved(graph) / _BYTES_PER_US, passes * graph.result.itemsize // 2, operations)


def estimated_us(layer: Layer, work: Work, gpu: Gpu, costs: Costs) -> float:
    (memory_us, passes, operations), pieces = _totals(layer.graph), work.depth // 8
    # A product reads both its sides from shared memory, which bounds a narrow one.
    cycles_each = max(work.columns / 2, 16 * work.columns.bit_count() + work.columns / 4)
    multiplying = costs.product * max(1, work.rows // 64) * work.terms / 16 * cycles_each
    moving = (work.pixel_rows + work.filter_rows) * (costs.copy * pieces + costs.row)
    moving += costs.store * passes * work.rows * work.columns / 8
    issuing = costs.locating * work.located * pieces / 32 + work.warps * (costs.step * work.steps + costs.tile)
    issuing += costs.operation * operations * work.rows * work.columns / 32

    waiting = work.steps * (costs.load_latency / work.stages**2 + costs.step_latency) + costs.tile_latency
    alone = multiplying + moving + issuing * costs.serial * 4 / work.warps + waiting
    tiles, blocks = -(-work.tiles // gpu.sm_count), -(-work.blocks // gpu.sm_count)  # of an SM
    in_turn = -(-work.tiles // work.blocks) * -(-blocks // work.resident)
    memory = costs.memory * memory_us * _CYCLES_PER_US
    units = tiles * multiplying, tiles * moving, tiles * issuing, in_turn * alone, memory
    cycles = sum(each**costs.overlap for each in units) ** (1 / costs.overlap)
    cycles += blocks * (costs.kept * work.kept_rows + costs.cached * work.cached_rows * pieces)
    return float(_LAUNCH_US * (1 + (layer.merged > 1)) + cycles / _CYCLES_PER_US)


def cudnn_estimate_us(graph: Convolution) -> float:
    """cuDNN fills whole tiles, and has few epilogues for nothing."""
    rows, _, depth = graph.product_sizes
    if graph.groups > 1:
        tile = 2 * graph.filters * max(32, graph.channels)
    else:
        tile = -(-graph.filters // 64) * 64 * -(-graph.channels // 32) * 32
    multiplies: float = rows * math.prod(graph.filter_shape[2:]) * graph.groups * tile * (graph.result.itemsize // 2)
    multiplies *= (0.8 + 24 / max(64, graph.filters)) * (1 + 8 / max(32, graph.channels))  # small tiles are slower
    time_us = 3.3 + depth / 900 + math.hypot(_totals(graph).memory_us, multiplies / _MULTIPLIES_PER_US)
    time_us += 2 * graph.result.nbytes / _BYTES_PER_US if graph.compiles_every_plan else 0
    return time_us * (_CUDNN_IN_FLOAT32 if graph.dtype == "float32" else 1)


def copies_us(program: Program) -> float:
    """What a form's kernels round its product should take, with any mending."""
    launches = sum(not kernel.weights_only for kernel in program.kernels) + program.spreads_nonfinite
    return _LAUNCH_US * launches + 2 * sum(nbytes for _, nbytes in program.temporaries) / _BYTES_PER_US


def sums_us(graph: Summed) -> float:
    """What a separate pass for the sums should take."""
    return _LAUNCH_US + graph.inner.result.nbytes / _BYTES_PER_US


def frame_us(graph: Framed) -> float:
    """What the kernels for a prologue and for the copies of slices should take."""
    return sum(_LAUNCH_US + 2 * copy.nbytes / _BYTES_PER_US for copy in graph.copies_for(graph.inner).values())
