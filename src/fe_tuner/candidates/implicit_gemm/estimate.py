"""What a kernel in `kernels/gemm/` should cost, from the rates of an H100. It has not been fitted to times."""

import math
from typing import NamedTuple

from ...hardware import Gpu
from .layer import Layer
from .tiling import memory_us

_LAUNCH_US, _CYCLES_PER_US = 1.4, 1750
_LATENCY, _STEP = 700, 120  # in cycles: of a load, and from one step's products to the next's
# What an SM does in a cycle
_MULTIPLIES, _SHARED_BYTES, _CACHE_BYTES, _RESULTS = 2048, 128, 40, 16
_LINE_BYTES = 128  # a shorter run of memory costs more for each byte


class Tile(NamedTuple):
    """The work for one tile of the result."""

    rows: int
    columns: int
    depth: int  # of the sums, with the terms that only fill them up
    steps: int  # each ends at a barrier
    loaded: float  # elements
    run: int  # how many of those are neighbours
    waits: float  # for loads, one after another


def estimated_us(layer: Layer, gpu: Gpu, tile: Tile, count: int, resident: int) -> float:
    """The time of `count` tiles, of which an SM has `resident` at once."""
    graph, itemsize = layer.graph, layer.graph.result.itemsize
    rows, passes = max(64, tile.rows), len(graph.outputs) + graph.epilogue.count("element")
    multiplying = rows * tile.columns * tile.depth * itemsize / 2 / _MULTIPLIES
    reading = rows // 64 * (64 + tile.columns) * tile.depth * itemsize / _SHARED_BYTES
    loading = (
        tile.loaded * itemsize * max(1, _LINE_BYTES / (min(tile.run, layer.channels) * itemsize)) ** 0.5 / _CACHE_BYTES
    )
    units = max(multiplying, reading), loading, tile.rows * tile.columns * passes / _RESULTS
    on_an_sm = -(-count // gpu.sm_count)
    alone = sum(units) + _STEP * tile.steps + _LATENCY * (tile.waits + bool(graph.epilogue.count("element")))
    cycles = max(
        on_an_sm * (0.8 * max(units) + 0.2 * (sum(units) + _STEP * tile.steps)), -(-on_an_sm // resident) * alone
    )
    mending_us = _LAUNCH_US * (layer.merged > 1)
    return _LAUNCH_US + mending_us + math.hypot(cycles / _CYCLES_PER_US, 0.8 * memory_us(graph))
