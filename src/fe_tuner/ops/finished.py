"""Takes the float64 reference of a product or a norm through the graph's epilogue."""

import numpy as np

from ..fusion.to_float64 import Bounded, bounded_outputs
from .fused import Fused
from .sampling import Expected, Memory
from .tensor import DTYPES, is_fp8


@np.errstate(all="ignore")
def finished(graph: Fused, memory: Memory, core: Expected) -> list[Expected]:
    """What each output should hold at the places where `core` has the value that the epilogue starts from."""
    if graph.epilogue.is_empty:
        return [core]
    xp, indices, dtype = memory.xp, core.indices, DTYPES[graph.result.dtype]
    sampled, channel = np.broadcast_shapes(*map(np.shape, indices)), indices[graph.channel_axis]
    places = {"scalar": [channel * 0], "channel": [channel], "sample": [indices[0], channel], "element": indices}
    operands = {
        operand.name: (memory.read(tensor, *places[operand.kind]) + xp.zeros(sampled)).reshape(core.values.shape)
        for operand, tensor in zip(graph.epilogue.operands, graph.operands)
    }
    outputs = bounded_outputs(graph.epilogue, xp, Bounded(core.values, core.scale), operands, core.tolerance)
    found = []
    for tensor, (values, scale) in zip(graph.outputs, outputs):
        scale = scale if is_fp8(tensor.dtype) else scale + dtype.smallest_normal
        is_checked = None if graph.has_finite_results else abs(values) + scale * core.tolerance < dtype.largest
        found.append(Expected(tensor, indices, values, scale, core.tolerance, is_checked))
    return found
