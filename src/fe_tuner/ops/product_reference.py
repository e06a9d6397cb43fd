"""What the references of convolutions and matrix products share."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .finished import finished, telling_size
from .missing_data import Gap
from .product import Product
from .sampling import Axis, Expected, Memory, expected_sums, read_scale, tolerance, write_all
from .tensor import DTYPES, is_fp8

# Tensor cores add FP8 products with fewer digits than float32 has.
_FP8_SUM_ERROR = 2.0**-7
_FP8_DEVIATION = 16.0  # far from both ends of the range


def factor_deviation(graph: Product) -> float:
    # Sums of about 1 stay clear of float16's limits. An activation that clips needs some past its corners.
    clips = graph.epilogue.arguments.get("activation") in ("relu6", "hardsigmoid", "hardswish")
    return graph.sum_length**-0.25 * telling_size(graph) ** 0.5 * (2 if clips else 1)


def fill_product(graph: Product, memory: Memory) -> None:
    deviation = factor_deviation(graph)
    for tensor in graph.inputs:
        if tensor in graph.factors:
            memory.randomize(tensor, deviation=_FP8_DEVIATION if is_fp8(graph.dtype) else deviation)
        elif tensor.role == "scale":
            descales = tensor.name.startswith("descale")
            write_all(memory, tensor, [deviation / _FP8_DEVIATION if descales else _FP8_DEVIATION])
        else:
            memory.randomize(tensor)


def expected_of_sums(graph: Product, memory: Memory, tf32: bool, sampled: Any) -> list[Expected]:
    """The outputs, given some indices of the result, and there the sums of its terms and of their squares."""
    result, tensors, (indices, (sums, squares)) = (
        graph.result,
        {tensor.name: tensor for tensor in graph.inputs},
        sampled,
    )
    allowed = tolerance(result.dtype, graph.sum_length, tf32)
    if is_fp8(graph.dtype):
        descale = np.prod([read_scale(memory, tensors[f"descale_{factor.name}"]) for factor in graph.factors]).item()
        sums, squares = sums * descale, squares * descale**2
        allowed = _FP8_SUM_ERROR + (DTYPES[result.dtype].rounding if is_fp8(result.dtype) else allowed)
    found = finished(graph, memory, expected_sums(result, indices, sums, squares, allowed))
    return [found[0].quantized(memory, tensors[f"scale_{result.name}"])] if is_fp8(result.dtype) else found


def gaps_in_the_first_factor(graph: Product, reached: Callable[[tuple[int, ...]], list[Axis]]) -> Iterator[Gap]:
    """At both ends and in the middle. `reached` gives the outputs that depend on one of its elements.

    Kernels multiply by zero at the edges, between phases and between groups. Some also round Inf to the largest number.
    """
    first = graph.factors[0]
    for share, value in ((0, math.nan), (0.55, math.nan if is_fp8(graph.dtype) else math.inf), (1, math.nan)):
        place = tuple(int(share * (size - 1)) for size in first.shape)
        yield Gap(value, first, [np.array([index]) for index in place], reached(place), graph.epilogue)
