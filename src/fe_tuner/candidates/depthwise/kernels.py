"""Sets up the kernels in `kernels/depthwise.py` for a tiling."""

import math
from typing import Any

from ...ops.conv.axis import Axis
from ...ops.conv.graph import Convolution
from ...ops.tensor import Tensor, packed
from ...ops.triton_kernel import Constant, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
from ...program import Choice, Program
from ..forms.form import Form
from ..forms.remap import Side, index, remap
from .strips import Strips, is_large
from .tiling import FILLING_THREADS, Tiling

_WARPS, _SUM_WARPS = 4, 8
_MOST_UNROLLED = 64  # loads, of a thread that asks for all its rows at once


def _axis_constant(axis: Axis, transposed: bool) -> tuple[int, ...]:
    """What `_meeting` in the kernel needs. Transposed, only every few taps fall on an input."""
    if not transposed:
        return axis.taps, axis.taps, axis.stride, axis.dilation
    common = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // common
    return (
        -(-axis.taps // period),
        axis.taps,
        axis.stride,
        axis.dilation,
        pow(axis.dilation // common, -1, period),
        period,
    )


def _geometry(strips: Strips) -> dict[str, Any]:
    """The arguments that both kernels have."""
    (depth, height, row), columns = strips.axes, strips.columns
    graph, last = strips.graph, strips.last_origin
    farthest = last + max(map(abs, columns), default=0)
    integer = integer_for(*(tensor.span for tensor in graph.tensors), farthest * graph.groups)
    terms = [[-1] * strips.length for _ in range(row.taps)]
    for output, tap, column in strips.products:
        terms[tap][output] = columns.index(column)
    return {
        "axes": tuple((integer(axis.inputs), axis.padding) for axis in strips.axes),
        "outputs": integer(row.outputs),
        # Compiled in, it makes each address of a strip an offset within the load. A small layer only waits for those.
        "vectors": Constant(strips.vectors) if is_large(graph) else integer(strips.vectors),
        "THREADS": Constant(32 * _WARPS),
        "WIDTH": Constant(strips.width),
        "DEPTH": None if depth == Axis() else Constant(_axis_constant(depth, strips.transposed)),
        "HEIGHT": Constant(_axis_constant(height, strips.transposed)),
        "TAPS": Constant(row.taps),
        "STEP": Constant(strips.step),
        "COLUMNS": Constant([(column, column < 0 or last + column >= row.inputs) for column in columns]),
        "TERMS": Constant(terms),
        "LENGTH": Constant(strips.length),
        "WHOLE": Constant((row.outputs - 1) % strips.length + 1),
    }


def _choice(tiling: Tiling, name: str, value: int) -> tuple[Choice]:
    words = f"depthwise kernel (channels={{channels}}, strip={{strip}}, lanes={{lanes}}, {name}={{{name}}})"
    sizes = {"channels": tiling.width, "strip": tiling.length, "lanes": tiling.lanes, name: value}
    return (Choice.of("depthwise", words, **sizes),)


def _convolve(graph: Convolution, tiling: Tiling, tensors: tuple[Tensor, ...]) -> Program:
    """`tensors` are the graph's inputs and outputs, under the names of their buffers."""
    strips = Strips(graph, tiling.width, tiling.length)
    (depth, height, row), threads, geometry = strips.axes, strips.strips * strips.vectors, _geometry(strips)
    counts = (
        tiling.lanes,
        height.outputs,
        strips.vectors // tiling.lanes,
        -(-row.outputs // tiling.length),
        depth.outputs,
    )
    turns = math.prod(_axis_constant(axis, strips.transposed)[0] for axis in (depth, height))
    # Few threads mostly wait for their loads, so each asks for all at once.
    at_once = threads < FILLING_THREADS and turns * (len(strips.columns) + row.taps) <= _MOST_UNROLLED
    arguments = {
        "image": tensors[0],
        "weights": tensors[1],
        "tensors": tensors[2:],
        "threads": threads,
        "digits": tuple(map(divisor, counts)),
        **geometry,
        "TURNS": Constant(turns),
        "CHANNEL_STRIDE": Constant(1 if tiling.turned_filter else strips.taps),
        "UNROLLED": Constant(turns if at_once else 1),
        **epilogue_constants(graph.epilogue),
    }
    kernel = triton_kernel("depthwise:depthwise", -(-threads // (32 * _WARPS)), arguments, warps=_WARPS)
    return Program((kernel,), (), _choice(tiling, "turned_filter", int(tiling.turned_filter)))


def _wgrad(graph: Convolution, tiling: Tiling, tensors: tuple[Tensor, ...]) -> Program:
    strips, (x, dy, dw) = Strips(graph, tiling.width, tiling.length), tensors
    (depth, height, row), count = strips.axes, -(-strips.strips // tiling.turns)
    parts, threads = packed("parts'", (count, dw.span), "float32"), count * strips.threads_in_part
    arguments = {
        "image": x,
        "dy": dy,
        "parts": parts,
        "threads": threads,
        "strips": strips.strips,
        "turns": tiling.turns,
        "digits": tuple(map(divisor, (tiling.lanes, depth.taps * height.taps, strips.vectors // tiling.lanes))),
        "strip_digits": tuple(map(divisor, (height.outputs, -(-row.outputs // tiling.length), depth.outputs))),
        **_geometry(strips),
    }
    # A thread has up to eight loads in flight, and a block reads whole sectors.
    slices = min(max(8, power_of_two(count)), 32 * _SUM_WARPS)
    columns = 8 * 32 * _SUM_WARPS // slices
    summing = {"parts": parts, "dw": dw, "count": count, "channels": divisor(graph.groups, integer_for(dw.span))}
    summing |= {"taps": strips.taps, "SLICES": Constant(slices), "COLUMNS": Constant(columns)}
    steps = (
        triton_kernel("depthwise:depthwise_wgrad", -(-threads // (32 * _WARPS)), arguments, warps=_WARPS),
        triton_kernel("depthwise:sum_parts", -(-dw.span // columns), summing, warps=_SUM_WARPS),
    )
    return Program(steps, ((parts.name, parts.nbytes),), _choice(tiling, "turns", tiling.turns))


def _with_turned_filter(form: Form) -> Form:
    weights, (image, name, *others) = form.inner.inputs[1], form.operands
    axes = {"channel": weights.shape[0], "tap": weights.span // weights.shape[0]}
    source, target = (
        Side(packed(own, tuple(axes.values()), weights.dtype, order), tuple(map(index, axes)))
        for own, order in ((name, (0, 1)), (f"{name}'", (1, 0)))
    )
    return form._replace(operands=(image, f"{name}'", *others), before=(*form.before, remap(source, target, axes)))


def program(form: Form, tiling: Tiling, constant_weights: bool = False) -> Program:
    """The kernels for the form's inner graph, between its copies."""
    form, graph = _with_turned_filter(form) if tiling.turned_filter else form, form.inner
    assert isinstance(graph, Convolution)
    tensors = tuple(tensor._replace(name=name) for tensor, name in zip(graph.inputs + graph.outputs, form.operands))
    own = (_wgrad if graph.op == "conv_wgrad" else _convolve)(graph, tiling, tensors)
    return form.program(constant_weights).with_kernels(own)
