"""A sample of a norm's backward pass in float64: whole groups for the sums, and some of their pixels for dx."""

import functools
from typing import Any

import numpy as np

from ...fusion.to_float64 import outputs_of
from ..finished import read_operands
from ..missing_data import Gap
from ..norm.reference import MEANS, fill_statistics
from ..norm.sums import Indices, sampled
from ..sampling import Expected, Memory, Region, tolerance
from ..summed.totals import expected_total, sum_and_scale
from ..tensor import DTYPES
from .graph import NormBackward

_FLOAT32_ERROR = 2.0**-20  # of y, relative to its terms. Within that, a kernel may take either side of a step


def fill_inputs(graph: NormBackward, memory: Memory, hard: bool) -> None:
    """The statistics' errors, and dy's mean, give both sums a weight in dx."""
    dy, x, *_ = graph.core_inputs
    memory.randomize(dy, mean=0.5)
    memory.randomize(x, mean=MEANS[graph.dtype])
    fill_statistics(graph, memory)
    for tensor in graph.sums * graph.given_sums:
        memory.randomize(tensor, deviation=graph.pixels)
    for tensor in (*graph.weights, *graph.inputs[len(graph.core_inputs) :]):
        memory.randomize(tensor)


@np.errstate(all="ignore")
def expected(graph: NormBackward, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    has_weights = bool(graph.weight_gradients) and not (region and len(region.axes) > 2)
    (part, within), xp = sampled(graph, region, every_sample=has_weights), memory.xp
    mean, rstd = (memory.read(tensor, *part.of_statistics) for tensor in graph.statistics)
    allowed, smallest = tolerance(graph.dtype, graph.product_sizes[2]), DTYPES[graph.dtype].smallest_normal
    for_sums = tolerance("float32", graph.samples * graph.pixels)

    def weights(at: Indices) -> list[Any]:
        return [memory.read(tensor, at[1]) for tensor in graph.weights] or [1.0, 0.0]

    def gradient(at: Indices) -> tuple[Any, Any, Any]:
        """The normalized input, the gradient, and how far that moves within the error of y."""
        normal, (weight, bias) = (memory.read(graph.core_inputs[1], *at) - mean) * rstd, weights(at)
        operands, y = read_operands(memory, graph.gradient, graph.operands, at, 1), normal * weight + bias
        error = (abs(normal * weight) + abs(bias)) * _FLOAT32_ERROR
        values, low, high = (outputs_of(graph.gradient, xp, y + shift, operands)[0] for shift in (0, -error, error))
        return normal, values, abs(low - values) + abs(high - values)

    def terms(at: Indices) -> list[Any]:
        normal, values, doubt = gradient(at)
        return [values * normal, values, (values * normal) ** 2, values**2, doubt * abs(normal), doubt]

    channels = part.indices()
    if graph.given_sums:
        added = [memory.read(tensor, channels[1]) for tensor in graph.sums] + [xp.zeros(channels[1].shape)] * 4
    else:
        added = part.over_pixels(terms)
    sums, squares, doubts, found, weight = added[:2], added[2:4], added[4:], [], weights(channels)[0]
    for tensor, *own in zip(graph.weight_gradients * has_weights, sums, squares, doubts):
        total, square, doubt = (each.sum(0, keepdims=True) for each in own)
        scale = abs(total) + square**0.5 + doubt * (1 / for_sums) + 1.0
        found.append(Expected(tensor, channels[1:2], total, scale, for_sums))
    means = [part.mean(each * weight) for each in sums]
    sizes = [
        part.mean((abs(total) + square**0.5 + doubt * (1 / allowed)) * abs(weight))
        for total, square, doubt in zip(sums, squares, doubts)
    ]

    places = (part._replace(samples=region.axes[0]) if region and len(region.axes) > 2 else part).indices(*within)
    (normal, values, doubt), weight = gradient(places), weights(places)[0]
    # A gradient may be a difference of its operands, and kernels approximate functions.
    scale = abs(values) + doubt * (1 / allowed) + (abs(memory.read(graph.core_inputs[0], *places)) + 1.0) / 8
    residual = sum(memory.read(tensor, *places) for tensor in graph.residuals)
    dx = (values * weight - normal * means[0] - means[1]) * rstd + residual
    dx_scale = (scale * abs(weight) + abs(normal) * sizes[0] + sizes[1]) * rstd + abs(residual) + smallest
    found += [Expected(tensor, places, values, scale, allowed) for tensor in graph.kept]
    total = functools.partial(sum_and_scale, result=graph.outputs[0], axis=1)
    found += [
        expected_total(each, graph.samples * graph.pixels, memory, True, total) for each in graph.dx_sums if not region
    ]
    return [Expected(graph.outputs[0], places, dx, dx_scale, allowed), *found]


def gaps(graph: NormBackward, memory: Memory) -> list[Gap]:
    """None, since no plan multiplies one group's values by another's zeros."""
    return []
