"""Each operation's example inputs and float64 reference. They need NumPy, which loading a plan does without."""

from typing import Any

import numpy as np

from .attention import example
from .attention import reference as attention
from .attention.graph import Attention
from .conv import reference as conv
from .conv.graph import Convolution
from .finished import finished
from .graph import Computation, Graph
from .matmul import reference as matmul
from .matmul.graph import Matmul
from .norm import reference as norm
from .norm.graph import GroupNorm
from .product import Product
from .sampling import Expected, Memory, Region, expected_sums, read_scale, tolerance, write_all
from .tensor import DTYPES, is_fp8

# Tensor cores add FP8 products with fewer digits than float32 has.
_FP8_SUM_ERROR = 2.0**-7
_FP8_DEVIATION = 16.0  # far from both ends of the range


def fill_inputs(graph: Computation, memory: Memory, hard: bool = False) -> None:
    """Write realistic random inputs or, with `hard`, those on which some plans are known to fail."""
    if isinstance(graph, Attention):
        example.fill_inputs(graph, memory, hard)
    elif isinstance(graph, Product):
        _fill_product(graph, memory)
    elif isinstance(graph, GroupNorm):
        norm.fill_inputs(graph, memory)
    else:
        for tensor in graph.inputs:
            memory.randomize(tensor, deviation=0.5)


def reference(graph: Graph, memory: Memory, tf32: bool, region: Region | None = None) -> list[Expected]:
    """Compute a sample of the outputs in float64, without cuDNN. With a `region`, the sample covers that."""
    if isinstance(graph, Attention):
        return (attention.backward if graph.backward else attention.forward)(graph, memory, tf32, region)
    if isinstance(graph, GroupNorm):
        return norm.expected(graph, memory, region)
    assert isinstance(graph, Convolution | Matmul)
    return _product(graph, memory, tf32, region)


def _fill_product(graph: Product, memory: Memory) -> None:
    # Sums of about 1 stay clear of float16's limits. An activation that clips needs some past its corners.
    clips = any(name in graph.epilogue.text for name in ("relu6", "hardsigmoid", "hardswish"))
    deviation = graph.sum_length**-0.25 * (2 if clips else 1)
    for tensor in graph.inputs:
        if tensor in graph.factors:
            memory.randomize(tensor, deviation=_FP8_DEVIATION if is_fp8(graph.dtype) else deviation)
        elif tensor.role == "scale":
            descales = tensor.name.startswith("descale")
            write_all(memory, tensor, [deviation / _FP8_DEVIATION if descales else _FP8_DEVIATION])
        else:
            memory.randomize(tensor)


def _product(graph: Convolution | Matmul, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    result, tensors = graph.result, {tensor.name: tensor for tensor in graph.inputs}
    sampled_sums: Any = matmul.sampled_sums if isinstance(graph, Matmul) else conv.sampled_sums
    indices, (sums, squares) = sampled_sums(graph, memory, region)
    allowed = tolerance(result.dtype, graph.sum_length, tf32)
    if is_fp8(graph.dtype):
        descale = np.prod([read_scale(memory, tensors[f"descale_{factor.name}"]) for factor in graph.factors]).item()
        sums, squares = sums * descale, squares * descale**2
        allowed = _FP8_SUM_ERROR + (DTYPES[result.dtype].rounding if is_fp8(result.dtype) else allowed)
    found = finished(graph, memory, expected_sums(result, indices, sums, squares, allowed))
    return [found[0].quantized(memory, tensors[f"scale_{result.name}"])] if is_fp8(result.dtype) else found
