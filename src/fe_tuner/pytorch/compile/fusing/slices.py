"""Finds the tensors that are a range of another's channels."""

import operator
from typing import NamedTuple

from torch import fx

from ....ops.tensor import ALIGNMENT
from ...lowering import PLACE, RUN_INTO
from ...op import layers
from ..nodes import always_equal, argument, aten, emit, is_layer, uncopied, value

SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


class Channels(NamedTuple):
    whole: fx.Node
    start: int
    stop: int

    @property
    def pitch(self) -> int:
        """The channels of the whole, or 0 if it has no others."""
        channels = value(self.whole).shape[1]
        return 0 if self.stop - self.start == channels else channels

    def added(self) -> fx.Node:
        """Add a node that views them."""
        return emit(aten.slice.Tensor, self.whole, 1, self.start, self.stop) if self.pitch else self.whole


def can_be_a_slice(node: fx.Node) -> bool:
    """Whether the tensor has several pixels, and a fixed number of channels that keeps the next ones aligned."""
    tensor = value(node)
    if not (3 <= tensor.ndim <= 5 and tensor.is_floating_point() and isinstance(channels := tensor.shape[1], int)):
        return False
    is_small = any(always_equal([tensor.numel()], [size]) for size in (0, channels))
    return not is_small and channels * tensor.itemsize % ALIGNMENT == 0


def channels_of(node: fx.Node) -> Channels | None:
    """Those that the node cuts out of its input, if that is what it does."""
    is_split = node.target is operator.getitem and node.args[0].target in SPLITS
    if not (is_split or node.target is aten.slice.Tensor):
        return None
    cut = node.args[0] if is_split else node
    whole, axis = cut.args[0], argument(cut, 2 if is_split else 1, "dim", 0)
    if axis % value(whole).ndim != 1 or not (can_be_a_slice(whole) and can_be_a_slice(node)):
        return None
    if is_split:
        start = sum(piece.shape[1] for piece in value(cut)[: node.args[1]])
    elif argument(node, 4, "step", 1) == 1 and isinstance(start := argument(node, 2, "start") or 0, int):
        start = slice(start, None).indices(value(whole).shape[1])[0]
    else:
        return None
    is_aligned = isinstance(start, int) and start * value(node).itemsize % ALIGNMENT == 0
    return Channels(whole, start, start + value(node).shape[1]) if is_aligned else None


def in_memory(node: fx.Node) -> Channels | None:
    """Where the tensor lies, if that is in a channels-last buffer or in a layer's result."""
    node = uncopied(node)
    if (own := channels_of(node)) and (outer := in_memory(own.whole)):
        return Channels(outer.whole, outer.start + own.start, outer.start + own.stop)
    is_a_result = node.target is operator.getitem and is_layer(node.args[0])
    if node.target in (PLACE, RUN_INTO) or (is_a_result and layers[node.args[0].args[0]].graph.layout == "nhwc"):
        return Channels(node, 0, value(node).shape[1]) if can_be_a_slice(node) else None
    return None
