"""The depthwise kernels in Triton, and their tilings. No search offers them until they have been timed."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ops import Graph
from ...ops.conv.axis import Axis
from ...ops.conv.graph import Convolution
from ...ops.tensor import Tensor, packed
from ...ops.triton_kernel import Constant, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
from ...program import Choice, Program
from ..forms.form import Form
from ..forms.port import remap_kernel
from ..forms.remap import Side, index, remap
from .form import channels_last
from .strips import Strips, is_large

_WARPS, _SUM_WARPS, _MOST_CANDIDATES = 4, 8, 12
_MOST_INPUTS, _MOST_PRODUCTS = 96, 256  # of one row for a strip; more would spill, or take seconds to compile
_MOST_VALUES = 208  # inputs and sums that a thread's registers hold
_MOST_UNROLLED = 64  # loads, of a thread that asks for all its rows at once
_MOST_THREADS = 2**31 - 2**10
_FILLING_THREADS = 2**17  # they fill a large GPU once
_FEW_TAPS = 9  # which a thread can afford to gather from a filter with its taps last


class Tiling(NamedTuple):
    width: int  # channels for each thread
    length: int  # of a strip
    lanes: int  # threads that lie side by side along the channels
    turns: int = 1  # strips for each thread of a weight gradient
    turned_filter: bool = False  # whether a copy first puts the filter's channels last, so that it loads as vectors


# Channels for each thread, the longest strip, and the most lanes.
_FOR_SMALL = ((1, 4, 32), (2, 4, 16), (1, 2, 32), (2, 8, 16), (1, 8, 16), (4, 4, 8), (4, 8, 8), (2, 2, 16))
_FOR_LARGE = ((4, 16, 16), (2, 16, 32), (4, 8, 16), (4, 16, 8), (2, 16, 16), (8, 8, 8), (2, 8, 32), (8, 4, 16))
_LAST_RESORT = (1, 1, 32)


def _step(strips: Strips) -> int:
    """The inputs from one strip's origin to the next one's."""
    stride = strips.axes[-1].stride
    return strips.length // stride if strips.transposed else strips.length * stride


def _last_origin(strips: Strips) -> int:
    return (strips.axes[-1].outputs - 1) // strips.length * _step(strips)


def _products(strips: Strips) -> list[tuple[int, int, int]]:
    """A strip's output, the tap, and the input counted from the strip's origin, unless that is always padding."""
    row, last, found = strips.axes[-1], _last_origin(strips), []
    for output, tap in itertools.product(range(strips.length), range(row.taps)):
        if strips.transposed:
            column, between = divmod(output + row.padding - tap * row.dilation, row.stride)
        else:
            column, between = output * row.stride - row.padding + tap * row.dilation, 0
        if not between and -last <= column < row.inputs:
            found.append((output, tap, column))
    return found


def _columns(strips: Strips) -> list[int]:
    return sorted({column for _, _, column in _products(strips)})


def _fits(strips: Strips) -> bool:
    if max(strips.length, strips.axes[-1].taps) > _MOST_INPUTS or strips.strips * strips.vectors >= _MOST_THREADS:
        return False
    inputs, products = len(_columns(strips)), len(_products(strips))
    is_small = inputs <= _MOST_INPUTS and products <= _MOST_PRODUCTS
    return is_small and (inputs + strips.length) * strips.width <= _MOST_VALUES


def _evened(graph: Convolution, shapes: tuple[tuple[int, int, int], ...]) -> Iterator[tuple[Strips, Tiling]]:
    for width, length, most_lanes in shapes:
        if _fits(strips := Strips(graph, width, length).evened()):
            lanes = next(count for count in range(most_lanes, 0, -1) if strips.vectors % count == 0)
            # A few lanes would each read a part of a sector. Then all of a pixel's channels lie side by side.
            lanes = lanes if 2 * lanes > most_lanes else strips.vectors
            yield strips, Tiling(strips.width, strips.length, lanes)


def tilings(graph: Convolution, constant_weights: bool = False) -> list[Tiling]:
    """Those of a channels-last graph, with the most promising first."""
    shapes = list(_evened(graph, _FOR_LARGE if is_large(graph) else _FOR_SMALL))
    shapes = shapes or list(_evened(graph, (*_FOR_SMALL, _LAST_RESORT)))
    if graph.op == "conv_wgrad":
        found = [
            tiling._replace(turns=min(strips.strips, -(-strips.strips * _threads_in_part(strips) // threads)))
            for threads in (_FILLING_THREADS // 2, _FILLING_THREADS if is_large(graph) else _FILLING_THREADS // 8)
            for strips, tiling in shapes
        ]
    else:
        taps = math.prod(graph.filter_shape[2:])
        best = constant_weights or (is_large(graph) and taps > _FEW_TAPS)
        ways = (best,) if constant_weights else (best, not best)
        found = [tiling._replace(turned_filter=way and taps > 1) for way in ways for _, tiling in shapes]
    return list(dict.fromkeys(found))[:_MOST_CANDIDATES]


def _threads_in_part(strips: Strips) -> int:
    return strips.vectors * strips.taps // strips.axes[-1].taps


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
    (depth, height, row), columns = strips.axes, _columns(strips)
    graph, last = strips.graph, _last_origin(strips)
    farthest = last + max(map(abs, columns), default=0)
    integer = integer_for(*(tensor.span for tensor in graph.tensors), farthest * graph.groups)
    terms = [[-1] * strips.length for _ in range(row.taps)]
    for output, tap, column in _products(strips):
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
        "STEP": Constant(_step(strips)),
        "COLUMNS": Constant([(column, column < 0 or last + column >= row.inputs) for column in columns]),
        "TERMS": Constant(terms),
        "LENGTH": Constant(strips.length),
        "WHOLE": Constant((row.outputs - 1) % strips.length + 1),
    }


def _choice(tiling: Tiling, name: str, value: int) -> tuple[Choice]:
    words = f"depthwise kernel (channels={{channels}}, strip={{strip}}, lanes={{lanes}}, {name}={{{name}}})"
    sizes = {"channels": tiling.width, "strip": tiling.length, "lanes": tiling.lanes, name: value}
    return (Choice.of("depthwise_strips", words, **sizes),)


def convolve(graph: Convolution, tiling: Tiling, tensors: tuple[Tensor, ...]) -> Program:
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
    at_once = threads < _FILLING_THREADS and turns * (len(_columns(strips)) + row.taps) <= _MOST_UNROLLED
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


def wgrad(graph: Convolution, tiling: Tiling, tensors: tuple[Tensor, ...]) -> Program:
    strips, (x, dy, dw) = Strips(graph, tiling.width, tiling.length), tensors
    (depth, height, row), count = strips.axes, -(-strips.strips // tiling.turns)
    parts, threads = packed("parts'", (count, dw.span), "float32"), count * _threads_in_part(strips)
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
    own = (wgrad if graph.op == "conv_wgrad" else convolve)(graph, tiling, tensors)
    return form.program(constant_weights, remap_kernel).with_kernels(own)


def direct_programs(graph: Graph, constant_weights: bool = False) -> Iterator[Program]:
    """A program for each tiling. For `nchw`, the kernel runs between copies to channels last and back."""
    if form := channels_last(graph):
        assert isinstance(form.inner, Convolution)
        yield from (program(form, tiling, constant_weights) for tiling in tilings(form.inner, constant_weights))
