"""A sample of a norm in float64: whole groups for the statistics, and some of their pixels for the result."""

import numpy as np

from ..finished import finished, telling_size
from ..missing_data import Gap
from ..sampling import Expected, Memory, Region, tolerance, whole, write_all
from ..tensor import DTYPES
from .graph import Norm
from .groups import Grouped
from .sums import sampled

# Statistics from plain sums of squares go wrong on such inputs, in float32 at least.
MEANS = {"float16": 100.0, "bfloat16": 20.0, "float32": 300.0}


def fill_statistics(graph: Grouped, memory: Memory) -> None:
    """Each group's are its own, and a little off."""
    (mean, rstd), random = graph.statistics, np.random.default_rng(0)
    write_all(memory, mean, MEANS[graph.dtype] + random.uniform(-1, 1, mean.shape))
    write_all(memory, rstd, random.uniform(0.5, 1.5, rstd.shape))


def fill_inputs(graph: Norm, memory: Memory, hard: bool) -> None:
    x = graph.core_inputs[0]
    memory.randomize(x, mean=MEANS[graph.dtype])
    # One outlier makes each group's statistics its own.
    counts = graph.samples, graph.sample_groups
    samples, groups = np.ix_(*whole(counts))
    outliers = np.random.default_rng(0).uniform(0, 2, counts) * min(graph.product_sizes[2], 1e8) ** 0.5
    corner = [np.zeros(1, dtype=np.int64)] * len(graph.x[2:])
    memory.write(x, memory.xp.asarray(MEANS[graph.dtype] + outliers), samples, groups * graph.group_channels, *corner)
    if graph.given_stats:
        fill_statistics(graph, memory)
    for tensor in graph.weights:
        memory.randomize(tensor, deviation=2.0 * telling_size(graph))
    for tensor in graph.operands:
        memory.randomize(tensor)


def expected(graph: Norm, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    x, affine, (part, within) = graph.core_inputs[0], graph.weights, sampled(graph, region)
    if graph.given_stats:
        mean, rstd = (memory.read(tensor, *part.of_statistics) for tensor in graph.statistics)
        deviation = 1 / rstd
    else:
        mean = part.mean(*part.over_pixels(lambda at: [memory.read(x, *at)]))
        deviation = (part.mean(*part.over_pixels(lambda at: [(memory.read(x, *at) - mean) ** 2])) + graph.eps) ** 0.5
    places = (part._replace(samples=region.axes[0]) if region and len(region.axes) > 2 else part).indices(*within)
    weight, bias = (memory.read(tensor, places[1]) for tensor in affine) if affine else (1.0, 0.0)
    normal = (memory.read(x, *places) - mean) / deviation
    # The mean is itself rounded to float32.
    rounded_mean = abs(mean) / deviation * DTYPES["float32"].rounding / tolerance(graph.dtype, 1) * 8
    scale = (abs(normal) + 1.0 + rounded_mean) * abs(weight) + abs(bias) + DTYPES[graph.dtype].smallest_normal
    core = Expected(graph.result, places, normal * weight + bias, scale, tolerance(graph.dtype, 1))
    statistics = (mean, abs(mean) / 32 + deviation), (1 / deviation, 1 / deviation)
    return finished(graph, memory, core) + [
        Expected(tensor, part.of_statistics, *bounded, tolerance("float32", 1))
        for tensor, bounded in zip(graph.core_outputs, statistics)
    ]


def gaps(graph: Norm, memory: Memory) -> list[Gap]:
    """None, since no plan multiplies one group's values by another's zeros."""
    return []
