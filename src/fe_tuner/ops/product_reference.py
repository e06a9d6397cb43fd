"""The epilogue in float64, on a sample of a product's sums."""

import numpy as np

from .product import Product
from .sampling import Expected, Memory, expected_sums, read_scale, tolerance
from .tensor import DTYPES, is_fp8

# Tensor cores add FP8 products with fewer digits than float32 has.
_FP8_SUM_ERROR = 2.0**-7


def reference(graph: Product, memory: Memory, tf32: bool) -> Expected:
    xp, [result], tensors = memory.xp, graph.outputs, {tensor.name: tensor for tensor in graph.inputs}
    indices, (sums, squares) = graph.sampled_sums(memory)
    allowed = tolerance(result.dtype, graph.sum_length, tf32)
    if is_fp8(graph.dtype):
        descale = np.prod([read_scale(memory, tensors[f"descale_{factor.name}"]) for factor in graph.factors]).item()
        sums, squares = sums * descale, squares * descale**2
        allowed = _FP8_SUM_ERROR + (DTYPES[result.dtype].rounding if is_fp8(result.dtype) else allowed)
    scale = expected_sums(result, indices, sums, squares, allowed).scale

    sampled = np.broadcast_shapes(*map(np.shape, indices))
    for name, index in (("bias", [indices[graph.channel_axis]]), ("residual", indices)):
        if name in tensors:
            term = (memory.read(tensors[name], *index) + xp.zeros(sampled)).reshape(sums.shape)
            sums, scale = sums + term, scale + abs(term)
    # No activation has a slope much above 1, so an error before it is no larger after it.
    values = graph.epilogue.activate(xp, sums)
    if graph.epilogue.activation == "sigmoid":  # it turns small sums into large values
        scale = scale + values
    expected = Expected(result, indices, values, scale, allowed)
    return expected.quantized(memory, tensors[f"scale_{result.name}"]) if is_fp8(result.dtype) else expected
