"""The kernels round an inner graph: the prologue, the copies from and to slices, and an epilogue that is left over."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...fusion.epilogue import Epilogue
from ..kernel import Kernel
from ..tensor import ALIGNMENT, Tensor
from ..triton_kernel import Constant, divisor, epilogue_constants, integer_for, triton_kernel
from .graph import INPUT, Framed

_FEWEST_VECTORS, _FEWEST_ELEMENTS = 256, 1024  # for a block


def kernels_before(graph: Framed, copies: Mapping[str, Tensor]) -> list[Kernel]:
    """What fills the copies of inputs."""
    return [
        _kernel(graph, graph.prologue, tensor, (*graph.prologue_operands, copies[INPUT]))
        if tensor.name == INPUT
        else _kernel(graph, Epilogue(), tensor, (copies[tensor.name],))
        for tensor in graph.inputs
        if tensor.name in copies
    ]


def kernels_after(graph: Framed, copies: Mapping[str, Tensor]) -> list[Kernel]:
    """What moves the copies of outputs into place."""
    return [_kernel(graph, Epilogue(), copies[each.name], (each,)) for each in graph.outputs if each.name in copies]


def epilogue_kernel(graph: Framed, copies: Mapping[str, Tensor]) -> Kernel:
    """What makes every output from the bare product, with all slices read and written in place."""
    inner = graph.inner
    product = copies.get(inner.result.name, inner.result)
    return _kernel(graph, inner.epilogue, product, graph.own(inner.operands) + graph.outputs)


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each tensor
    is_spatial: bool


def _axes(tensors: Sequence[Tensor], order: Sequence[int]) -> list[_Axis]:
    """From the innermost to the batch. Spatial dimensions are one axis where no tensor has a gap between them."""
    axes: list[_Axis] = []
    for dimension in reversed(order):
        axis = _Axis(tensors[0].shape[dimension], tuple(each.strides[dimension] for each in tensors), dimension > 1)
        if axis.is_spatial and axis.size == 1:
            continue
        last = axes[-1] if axes and axis.is_spatial and axes[-1].is_spatial else None
        if last and axis.strides == tuple(last.size * stride for stride in last.strides):
            axes[-1] = last._replace(size=last.size * axis.size)
        else:
            axes.append(axis)
    return axes


def _kernel(graph: Framed, expression: Epilogue, source: Tensor, tensors: tuple[Tensor, ...]) -> Kernel:
    """`tensors` are the expression's operands and then its outputs."""
    whole = [tensor for tensor in (source, *tensors) if tensor.shape == source.shape]
    first, *others = axes = _axes(whole, graph.inner.memory_order)
    vector = math.gcd(ALIGNMENT // source.itemsize, first.size, *(step for axis in others for step in axis.strides))
    vector = vector if set(first.strides) == {1} else 1
    integer = integer_for(*(tensor.span for tensor in whole))
    strides = {
        tensor: (integer(first.strides[place]), *(integer(axis.strides[place] // vector) for axis in others))
        for place, tensor in enumerate(whole)
    }
    count, rows = math.prod(source.shape) // vector, max(_FEWEST_VECTORS, _FEWEST_ELEMENTS // vector)
    sizes = first.size // vector, *(axis.size for axis in others[:-1])
    arguments = {
        "source": source,
        "tensors": tensors,
        "count": integer(count),
        "sizes": tuple(divisor(size, integer) for size in sizes),
        "source_strides": strides[source],
        "strides": tuple(strides.get(tensor, ()) for tensor in tensors),
        "CHANNEL_AXIS": Constant([axis.is_spatial for axis in axes].index(False)),
        "VECTOR": Constant(vector),
        "ROWS": Constant(rows),
        **epilogue_constants(expression),
    }
    return triton_kernel("strided:strided_pointwise", -(-count // rows), arguments)
