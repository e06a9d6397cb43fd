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
from .layer import Layer

_CYCLES_PER_US, _BYTES_PER_US, _MULTIPLIES_PER_US = 1750, 3.5e6, 3.5e8  # of a Hopper GPU; only their proportions matter
_LAUNCH_US = 1.2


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
    tiles: int
    blocks: int
    resident: int  # blocks on an SM


class Costs(NamedTuple):
    """In an SM's cycles."""

    product: float  # for each that the tensor cores need at best
    copy: float  # for 16 bytes
    short_copy: float  # for each run of them
    locating: float  # for a thread's row
    step: float  # for a warp
    tile: float  # for a warp
    operation: float  # of an epilogue, for a warp
    store: float  # for 16 bytes
    short_store: float  # for each run of them
    load_latency: float
    step_latency: float
    tile_latency: float
    alone: float  # how much slower a lone warp issues instructions than its scheduler could
    kept_copy: float
    memory: float  # its share that nothing hides
    overlap: float  # the power of the norm that adds up the units' times. With 1, none overlap


PATCH_COSTS = Costs(
    product=0.85,
    copy=0.016,
    short_copy=1,
    locating=6,
    step=24,
    tile=30,
    operation=0.21,
    store=0.48,
    short_store=0.13,
    load_latency=590,
    step_latency=97,
    tile_latency=58,
    alone=0.06,
    kept_copy=1.4,
    memory=0.46,
    overlap=1.7,
)
GATHERING_COSTS = Costs(
    product=0.27,
    copy=0.0049,
    short_copy=0.0098,
    locating=2.9,
    step=2,
    tile=4.8,
    operation=0.12,
    store=0.046,
    short_store=0.072,
    load_latency=38,
    step_latency=96,
    tile_latency=550,
    alone=0.75,
    kept_copy=0.4,
    memory=0.21,
    overlap=0.68,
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
    row = costs.copy * pieces + costs.short_copy
    moving = (work.pixel_rows + work.filter_rows) * row
    moving += work.rows * passes * (costs.store * work.columns / 8 + costs.short_store)
    issuing = costs.locating * work.located * pieces / 32 + work.warps * (costs.step * work.steps + costs.tile)
    issuing += costs.operation * operations * work.rows * work.columns / 32

    waiting = costs.load_latency * work.steps / work.stages**2 + costs.step_latency * work.steps + costs.tile_latency
    alone = multiplying + moving + issuing * costs.alone * 4 / work.warps + waiting
    on_an_sm, blocks = -(-work.tiles // gpu.sm_count), -(-work.blocks // gpu.sm_count)
    in_turn = -(-work.tiles // work.blocks) * -(-blocks // work.resident)
    units = (on_an_sm * multiplying, on_an_sm * moving, on_an_sm * issuing, in_turn * alone)
    units += (costs.memory * memory_us * _CYCLES_PER_US,)
    cycles = sum(each**costs.overlap for each in units) ** (1 / costs.overlap)
    cycles += costs.kept_copy * blocks * work.kept_rows * row
    return _LAUNCH_US * (1 + (layer.merged > 1)) + cycles / _CYCLES_PER_US


def cudnn_estimate_us(graph: Convolution) -> float:
    """cuDNN fills whole tiles, and has few epilogues for nothing."""
    rows, _, depth = graph.product_sizes
    if graph.groups > 1:
        tile = 2 * graph.filters * max(32, graph.channels)
    else:
        tile = -(-graph.filters // 64) * 64 * -(-graph.channels // 32) * 32
    multiplies = rows * math.prod(graph.filter_shape[2:]) * graph.groups * tile * (graph.result.itemsize // 2)
    epilogue_us = graph.result.nbytes / _BYTES_PER_US if graph.compiles_every_plan else 0
    return 3.3 + depth / 900 + math.hypot(_totals(graph).memory_us, multiplies / _MULTIPLIES_PER_US) + epilogue_us


def frame_us(graph: Framed) -> float:
    """What the kernels for a prologue and for the copies of slices should take."""
    return sum(_LAUNCH_US + 2 * copy.nbytes / _BYTES_PER_US for copy in graph.copies_for(graph.inner).values())
