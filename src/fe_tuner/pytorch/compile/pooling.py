"""Restates max pooling's gradient so that Inductor's kernel has little arithmetic, and the pool's input is not saved.

Inductor's own turns each window's choice into an index and checks that, which takes several times as long as the loads.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.nn import functional

from .. import private
from ..aten import has_symbolic_sizes
from ..op import define
from ..tensors import order_of
from .nodes import aten, decompose, emit, packed_in_order, value

TARGETS = (aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
_NO_TAP, _NO_WINDOW = -1, -2


def restate_gradients(graph: fx.Graph) -> None:
    """In the joint graph, each becomes one operator, or the partitioner would save some of its steps."""
    for node in [node for node in graph.nodes if node.target in TARGETS]:
        dy, result, indices = node.args[0], value(node), node.args[-1]
        if indices.target is not getattr(private.pooling(), "indices", None) or has_symbolic_sizes([result]):
            continue
        choices, taps, sizes, strides, padding, dilation = indices.args
        if {*dilation} == {1}:
            with graph.inserting_before(node):
                geometry = sizes, taps, strides, padding, order_of(result.stride())
                node.replace_all_uses_with(emit(_GRADIENT, dy, choices, *geometry))
            graph.erase_node(node)


def expand_gradients(module: fx.GraphModule) -> None:
    """In the backward pass, replace that operator by its steps."""
    if module.graph.find_nodes(op="call_function", target=_GRADIENT):
        decompose(module, {_GRADIENT}, private.compiler().decompositions() | {_GRADIENT: _gradient})


def _gradient(
    dy: Tensor,
    choices: Tensor,
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    order: Sequence[int],
) -> Tensor:
    """Each pixel adds up `dy` of the windows that chose it. `choices` has each window's tap, counted row by row."""

    def at_pixels(windows: Tensor, shifts: Sequence[int], outside: int) -> Tensor:
        margins: list[int] = []
        for axis, size, stride, before, shift in zip(range(-len(sizes), 0), sizes, strides, padding, shifts):
            repeats = windows.unsqueeze(axis)
            windows = repeats.expand(*repeats.shape[:axis], stride, *repeats.shape[axis:][1:]).flatten(axis - 1, axis)
            margins = [shift - before, size - windows.shape[axis] - shift + before, *margins]
        return functional.pad(windows, margins, value=outside)

    def own_taps(shifts: Sequence[int]) -> Tensor:
        number, exists = dy.new_zeros((), dtype=torch.int32), dy.new_ones((), dtype=torch.bool)
        for size, count, stride, before, shift in zip(sizes, taps, strides, padding, shifts):
            tap = torch.arange(before, before + size, dtype=torch.int32, device=dy.device) % stride + shift
            number, exists = number[..., None] * count + tap, exists[..., None] & (tap < count)
        return torch.where(exists, number, _NO_TAP)

    wide = dy.to(torch.promote_types(dy.dtype, torch.float32))
    # Along each axis, how much sooner than the last one each window that may hold a pixel starts.
    all_shifts = [range(0, count, stride) for count, stride in zip(taps, strides)]
    terms = (
        torch.where(at_pixels(choices, shifts, _NO_WINDOW) == own_taps(shifts), at_pixels(wide, shifts, 0), 0)
        for shifts in itertools.product(*all_shifts)
    )
    return packed_in_order(functools.reduce(torch.add, terms).to(dy.dtype), order)


_GEOMETRY = "int[] sizes, int[] taps, int[] strides, int[] padding, int[] order"
_GRADIENT = define("max_pool_gradient", f"(Tensor dy, Tensor choices, {_GEOMETRY}) -> Tensor", _gradient)
