"""The tilings of a layer norm's two passes, and the launches of `kernels/layer_norm.py` for each."""

import struct
from typing import Any, NamedTuple

from ...hardware import Gpu
from ...ops.layer_norm.graph import LayerNorm, LayerNormBackward, Rows
from ...ops.norm.statistics import partial_sums
from ...ops.summed.kernels import totals_kernel
from ...ops.tensor import widest_vector
from ...ops.triton_kernel import Constant, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
from ...program import Choice, Program
from .kernels import NAME

_SUMS = ("dweight", "dbias", "dx_sum")
_FORWARD = ((4, 4), (1, 4), (4, 2), (2, 4), (1, 2), (4, 1), (8, 4))  # warps, and a thread's vectors
_BACKWARD = (
    (8, 1, 2),
    (4, 1, 5),
    (4, 2, 3),
    (8, 2, 1),
    (8, 1, 3),
    (8, 1, 1),
    (4, 1, 3),
    (2, 2, 5),
)  # and an SM's blocks
_MOST_WARPS = 16  # a wider row takes more warps, and then more vectors


class Tiling(NamedTuple):
    """A tile is `rows` whole rows. Forward, a block takes so many `tiles`. Backward, `parts` blocks share them all."""

    rows: int
    warps: int
    tiles: int = 0
    parts: int = 0


def tilings(graph: Rows, gpu: Gpu) -> list[Tiling]:
    """The most promising first."""
    found, lanes = [], power_of_two(graph.x[-1]) // widest_vector(graph.dtype, graph.x[-1])
    for warps, vectors, *on_an_sm in _FORWARD if isinstance(graph, LayerNorm) else _BACKWARD:
        warps = min(_MOST_WARPS, max(warps, lanes // (32 * vectors)))
        rows = max(1, 32 * warps * vectors // lanes)
        if on_an_sm:
            found.append(Tiling(rows, warps, parts=min(gpu.sm_count * on_an_sm[0], -(-graph.rows // rows))))
        else:
            found.append(Tiling(own := max(1, rows // vectors), warps, tiles=rows // own))
    return list(dict.fromkeys(found))


def _sizes(graph: Rows, tiling: Tiling) -> tuple[dict[str, Any], dict[str, Any]]:
    """The integers and the constants that both kernels take."""
    channels, vector = graph.x[-1], widest_vector(graph.dtype, graph.x[-1])
    integer = integer_for((graph.rows + (tiling.tiles + tiling.parts + 1) * tiling.rows) * channels)
    numbers = struct.unpack("<2i", struct.pack("<2f", 1 / channels, graph.eps))
    constants = {"RMS": graph.rms, "VECTOR": vector, "ROWS": tiling.rows, "COLUMNS": power_of_two(channels)}
    integers = {"rows": integer(graph.rows), "vectors": channels // vector, "numbers": numbers}
    return integers, {name: Constant(value) for name, value in constants.items()}


def program(graph: Rows, tiling: Tiling) -> Program:
    (integers, constants), temporaries = _sizes(graph, tiling), []
    if isinstance(graph, LayerNorm):
        tensors = {"x": graph.inputs[0], "affine": graph.weights or None, "tensors": graph.operands + graph.outputs}
        integers["sample_rows"] = divisor(graph.rows // graph.x[0], type(integers["rows"]))
        arguments, blocks = tensors | integers | constants, -(-graph.rows // (tiling.tiles * tiling.rows))
        arguments |= {"AT_ONCE": Constant(tiling.tiles)} | epilogue_constants(graph.epilogue)
        steps = [triton_kernel("layer_norm:layer_norm", blocks, arguments, warps=tiling.warps)]
    else:
        assert isinstance(graph, LayerNormBackward)
        if graph.sums:
            temporaries.append(partial_sums(-(-len(graph.sums) // 2) * graph.x[-1], tiling.parts))
        given = {tensor.name: tensor for tensor in (*graph.inputs, graph.outputs[0])}
        arguments = given | dict(zip(["partials"], temporaries)) | integers | constants
        arguments["SUMS"] = Constant([_SUMS.index(tensor.name) for tensor in graph.sums])
        steps = [triton_kernel("layer_norm:layer_norm_gradient", tiling.parts, arguments, warps=tiling.warps)]
        steps += [totals_kernel(partials, graph.sums) for partials in temporaries]
    words = "layer norm kernel (rows={rows}, warps={warps}, " + ("parts={parts})" if tiling.parts else "tiles={tiles})")
    choice = Choice.of(graph.op, words, **{name: value for name, value in tiling._asdict().items() if value})
    return Program(tuple(steps), tuple((each.name, each.nbytes) for each in temporaries), (choice,), source=NAME)
