"""The launches of `kernels/channel_sums.py`, and what a product needs to give the partial sums itself."""

from typing import Any

from ..kernel import Kernel
from ..norm.statistics import partial_sums, statistics_kernel
from ..tensor import Tensor, widest_vector
from ..triton_kernel import Constant, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
from .graph import Summed

_THREADS, _BLOCKS, _MOST_PARTS = 256, 528, 512
_WIDEST_BYTES = 256  # of a block's share of a row
_REGISTERS = 128


def terms_constant(graph: Summed) -> dict[str, Any]:
    """What `kernels.sums.with_tile` adds up. With None, it is the statistics."""
    return {"TERMS": None if graph.eps else epilogue_constants(graph.sums)["COMPUTE"]}


def merging_kernel(graph: Summed, partials: Tensor) -> Kernel:
    if graph.eps:
        return statistics_kernel(partials, graph.totals, graph.rows, graph.eps)
    return totals_kernel(partials, graph.totals)


def totals_kernel(partials: Tensor, totals: tuple[Tensor, ...]) -> Kernel:
    arguments = {"partials": partials, "totals": totals, "parts": partials.shape[1]}
    return triton_kernel("channel_sums:total_sums", totals[0].span, arguments, warps=1)


def separate_kernels(graph: Summed, finishes: bool) -> tuple[list[Kernel], Tensor]:
    """A pass over the result and the merging, with their temporary. If the pass `finishes`, it applies the epilogue."""
    result = graph.inner.result
    vector = widest_vector(result.dtype, graph.channels)
    columns = min(power_of_two(graph.channels), _WIDEST_BYTES // result.itemsize, 32 * vector)
    at_once = 4 if graph.sums.count("element") < 2 else 2
    rows, slabs = at_once * _THREADS * vector // columns, -(-graph.channels // columns)
    partials = partial_sums(graph.channels, min(-(-graph.rows // rows), -(-_BLOCKS // slabs), _MOST_PARTS))
    integer, epilogue = integer_for(result.span), epilogue_constants(graph.epilogue)
    arguments = {
        "tensors": graph.operands + graph.inner.outputs,
        "partials": partials,
        "rows": integer(graph.rows),
        "vectors": graph.channels // vector,
        "slabs": divisor(slabs),
        "parts": partials.shape[1],
        **{"VECTOR": Constant(vector), "ROWS": Constant(rows), "COLUMNS": Constant(columns)},
        "AT_ONCE": Constant(at_once),
        **(epilogue if finishes else epilogue | {"COMPUTE": None}),
        **terms_constant(graph),
    }
    blocks = slabs * partials.shape[1]
    first = triton_kernel("channel_sums:channel_sums", blocks, arguments, _REGISTERS, warps=_THREADS // 32)
    return [first, merging_kernel(graph, partials)], partials
