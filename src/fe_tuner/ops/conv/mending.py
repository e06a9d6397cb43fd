"""The last step of a plan that lets an Inf or NaN reach outputs that do not depend on it, as 0 x Inf does.

It looks for outputs that are not finite, and computes those again by the definition. All channels of a group go bad
together, so it reads only one of them, the sentinel.
"""

import math
from typing import Any, NamedTuple

from ..kernel import Kernel
from ..tensor import Tensor
from ..triton_kernel import Constant, Wide, triton_kernel
from .axis import spatial_axes
from .graph import Convolution

_TERMS = ("bias", "residual", "channel_scale", "sample_bias")
_APART, _ADJACENT = 1024, 4096  # the most sentinels for a block
_FEWEST_BLOCKS = 256  # among which the rare work is shared
_REGISTERS = 64  # the scan needs many threads at once, and the rare work can spill
_SHORTEST_PLANE, _LONGEST_RUN = 256, 2**18


class _Sentinels(NamedTuple):
    """kernels/mending.py says what these mean."""

    lines: int
    line_length: int
    step: int
    run: int
    spacing: int


def _sentinels(graph: Convolution, run: int) -> _Sentinels:
    [result] = graph.outputs
    members, plane = result.shape[1] // graph.groups, math.prod(result.shape[2:])
    if not run and graph.op != "conv_wgrad" and 1 < members <= _LONGEST_RUN:
        if result.strides[1] > 1 and plane >= _SHORTEST_PLANE:
            return _Sentinels(result.shape[0] * graph.groups, plane, 1, members, plane)
        run = members if result.strides[1] == 1 else 1
    run = run if 0 < run <= _LONGEST_RUN else 1
    return _Sentinels(1, result.span // run, run, run, 1)


def _five(tensor: Tensor) -> tuple[list[int], list[int]]:
    """The shape and the strides, with three spatial dimensions."""
    ones = [1] * (5 - len(tensor.shape))
    return [*tensor.shape[:2], *ones, *tensor.shape[2:]], [*tensor.strides[:2], *ones, *tensor.strides[2:]]


def _geometry(graph: Convolution) -> dict[str, Any]:
    """Every pass as one sum. An output is a row, a member of a group, and a place. A term is a channel and a place."""
    (shape, strides), (_, data), (weights_shape, weights) = map(_five, (*graph.outputs, *graph.factors))
    channels, filters, axes = graph.channels, graph.filters, spatial_axes(graph)
    if graph.op == "conv":
        members, depth = filters, channels
        by_output = (data[0], channels * data[1], 0, data[1]), (0, filters * weights[0], weights[0], weights[1])
        reach = [(axis.inputs, axis.stride, axis.dilation, -axis.padding, 1) for axis in axes]
    elif graph.op == "conv_wgrad":  # whose rows are the channels, whose weights are dy, and whose depth is the batch
        members, depth = filters, weights_shape[0]
        shape[:2], strides[:2] = shape[1::-1], strides[1::-1]
        by_output = (data[1], channels * data[1], 0, data[0]), (0, filters * weights[1], weights[1], weights[0])
        reach = [(axis.inputs, axis.dilation, axis.stride, -axis.padding, 1) for axis in axes]
    else:
        members, depth = channels, filters
        by_output = (data[0], filters * data[1], 0, data[1]), (0, filters * weights[0], weights[1], weights[0])
        reach = [(axis.outputs, 1, -axis.dilation, axis.padding, axis.stride) for axis in axes]
    return {
        "shape": tuple(shape),
        "strides": tuple(map(Wide, strides)),
        "members": members,
        "terms": (depth, *weights_shape[2:]),
        "data_strides": tuple(map(Wide, (*by_output[0], *data[2:]))),
        "weight_strides": tuple(map(Wide, (*by_output[1], *weights[2:]))),
        "axes": tuple(reach),
    }


def mending_kernel(graph: Convolution, run: int = 0) -> Kernel:
    """`run` neighbours in memory may be known to go bad together, and then share a sentinel."""
    found, epilogue, tensors = _sentinels(graph, run), graph.epilogue, {t.name: t for t in graph.inputs[2:]}
    most = _ADJACENT if found.step == 1 else _APART
    share = min(most, 16 * -(-found.lines * found.line_length // (16 * _FEWEST_BLOCKS)))
    outputs = 4 if graph.op == "conv_wgrad" else 16
    arguments = {
        **dict(zip(("data", "weights", "result"), (*graph.factors, *graph.outputs))),
        **{name: tensors.get(name) for name in _TERMS},
        "line_length": Wide(found.line_length),
        "line_stride": Wide(found.line_length * found.run),
        "share": share,
        "step": Constant(1) if found.step == 1 else Wide(found.step),
        "run": found.run,
        "spacing": Wide(found.spacing),
        **_geometry(graph),
        "TRANSPOSED": Constant(graph.op in ("conv_dgrad", "conv_transpose")),
        "ACTIVATION": Constant(epilogue.activation or ""),
        "NEGATIVE_SLOPE": Constant(epilogue.negative_slope),
        "RESIDUAL_LAST": Constant(epilogue.residual_last),
        "SENTINELS": Constant(most),
        "OUTPUTS": Constant(outputs),
        "TERMS": Constant(256 // outputs),
    }
    is_whole = found.step == 1 and not found.line_length % 16
    aligned = ("line_length", "line_stride", "share") if is_whole else ()
    blocks = found.lines * -(-found.line_length // share)
    return triton_kernel("mending:mend_nonfinite", blocks, arguments, aligned, _REGISTERS)
