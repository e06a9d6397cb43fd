"""A sample of either pass of a layer norm in float64: whole rows, and all of them for the sums."""

from typing import Any

import numpy as np

from ..finished import finished, telling_size
from ..missing_data import Gap
from ..norm.reference import MEANS
from ..sampling import SAMPLE_ELEMENTS, Expected, Memory, Region, sample, tolerance
from ..summed.totals import added_up
from ..tensor import DTYPES
from .graph import LayerNorm, LayerNormBackward

Pass = LayerNorm | LayerNormBackward


def fill_inputs(graph: Pass, memory: Memory, hard: bool) -> None:
    """A mean in dy gives its sum a weight in dx. One in x shows whether it is subtracted, and how exactly."""
    for tensor in graph.inputs:
        mean = {"x": 1.0 if graph.rms else MEANS[graph.dtype], "dy": 0.5}.get(tensor.name, 0.0)
        is_scaled = tensor in graph.weights and isinstance(graph, LayerNorm)
        memory.randomize(tensor, mean, 2.0 * telling_size(graph) if is_scaled else 1.0)  # type: ignore[arg-type]


def expected(graph: Pass, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    is_of_rows = region and len(region.axes) > 1
    rows = region.axes[:-1] if region and is_of_rows else sample(graph.x[:-1], SAMPLE_ELEMENTS // 4 // graph.x[-1])
    at, allowed = np.ix_(*rows, np.arange(graph.x[-1])), tolerance(graph.dtype, graph.x[-1])
    if isinstance(graph, LayerNorm):
        normal, _, doubt = _normalized(graph, memory, at)
        weight, bias = [memory.read(tensor, at[-1]) for tensor in graph.weights] + [1.0, 0.0][len(graph.weights) :]
        scale = (abs(normal) + 1.0 + doubt / allowed) * abs(weight) + abs(bias) + DTYPES[graph.dtype].smallest_normal
        return finished(graph, memory, Expected(graph.result, at, normal * weight + bias, scale, allowed))
    values, scale = _gradients(graph, memory, memory.read(graph.inputs[0], *at), at, allowed)["dx_sum"]
    dx = Expected(graph.outputs[0], at, values, scale, allowed)
    return [dx] if is_of_rows else [dx, *_sums(graph, memory)]


def _normalized(graph: Pass, memory: Memory, at: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """The normalized x, each row's inverse deviation, and how far a mean in float32 may move the former."""
    x = memory.read(next(tensor for tensor in graph.inputs if tensor.name == "x"), *at)
    mean = x.mean(-1, keepdims=True) * (not graph.rms)
    rstd = (((x - mean) ** 2).mean(-1, keepdims=True) + graph.eps) ** -0.5
    return (x - mean) * rstd, rstd, abs(mean) * rstd * DTYPES["float32"].rounding * 8


def _gradients(
    graph: LayerNormBackward, memory: Memory, dy: Any, at: tuple[Any, ...], allowed: float
) -> dict[str, Any]:
    """The terms of each sum, and their scales."""
    normal, rstd, doubt = _normalized(graph, memory, at)
    weighted = dy * (memory.read(graph.weights[0], at[-1]) if graph.affine else 1.0)
    size = abs(normal) + doubt / allowed

    def mean(values: Any) -> Any:
        return values.mean(-1, keepdims=True)

    dx = (weighted - mean(weighted) * (not graph.rms) - normal * mean(weighted * normal)) * rstd
    scale = abs(weighted) + mean(abs(weighted)) + size * mean(abs(weighted * normal))
    scale = (scale + abs(normal) * mean(abs(weighted) * size)) * rstd + DTYPES[graph.dtype].smallest_normal
    return {"dweight": (dy * normal, abs(dy) * size), "dbias": (dy, abs(dy)), "dx_sum": (dx, scale)}


def _sums(graph: LayerNormBackward, memory: Memory) -> list[Expected]:
    channels, allowed = graph.x[-1], tolerance("float32", graph.rows)

    def terms(dy: Any, at: tuple[Any, ...]) -> list[Any]:
        found = _gradients(graph, memory, dy, at, allowed)
        return [each for values, scale in (found[tensor.name] for tensor in graph.sums) for each in (values, scale**2)]

    totals = added_up(memory, graph.inputs[0], -1, terms) if graph.sums else []
    return [
        Expected(tensor, (np.arange(channels),), total, abs(total) + squares**0.5 + 1e-30, allowed)
        for tensor, total, squares in zip(graph.sums, totals[::2], totals[1::2])
    ]


def gaps(graph: Pass, memory: Memory) -> list[Gap]:
    """None, since no plan multiplies one row's values by another's zeros."""
    return []
