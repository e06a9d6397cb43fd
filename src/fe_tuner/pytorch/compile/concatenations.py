"""Turns concatenations of channels into buffers, so that layers can write their results where the `cat` has them.

Concatenations with the same tensors side by side share a buffer, as those of a dense block do.
"""

import itertools
from collections.abc import Callable, Collection

import torch
from torch import fx

from ..lowering import PLACE, can_write_in_place
from ..tensors import order_of
from .fusing.convolution import is_ungrouped
from .fusing.growth import Growth, is_fusible
from .fusing.slices import SPLITS, Channels, can_be_a_slice, channels_of
from .nodes import CONVERT, argument, aten, emit, has_streams, is_view, uncopied, value
from .weights import Weights


def share_buffers(graph: fx.Graph, weights: Weights, takes: Callable[[torch.device], bool]) -> None:
    """Rewrite the concatenations that have a convolution's result among their parts."""
    cats = [node for node in graph.find_nodes(op="call_function", target=aten.cat.default) if _joins_channels(node)]
    if not cats or has_streams(graph) or not can_write_in_place():
        return
    results = {
        fusion.last
        for node in graph.nodes
        if is_ungrouped(node) and takes(value(node).device) and not weights.decide(node)
        for fusion in Growth(value(node).dtype, weights).all_fusions(node)
    }
    movable = {node for node in results if _memory_format(node) is not None and all(map(_reads_slices, node.users))}
    buffers: list[_Buffer] = []
    for cat in reversed(cats):
        parts = _parts(cat)
        if not any(buffer.take(cat, parts) for buffer in buffers) and not movable.isdisjoint(parts):
            buffers.append(_Buffer(cat, parts))
    moved: dict[fx.Node, fx.Node] = {}
    for buffer in buffers:
        if buffer.saves_copies(movable):
            buffer.fill(movable, moved)
    for old, new in moved.items():
        old.replace_all_uses_with(new, new.__lt__)
    graph.eliminate_dead_code()


def _joins_channels(node: fx.Node) -> bool:
    if node.target is not aten.cat.default or argument(node, 1, "dim", 0) % value(node).ndim != 1:
        return False
    are_alike = all(can_be_a_slice(part) and value(part).dtype == value(node).dtype for part in node.args[0])
    return are_alike and len(node.args[0]) > 1 and _memory_format(node) is not None


def _memory_format(node: fx.Node) -> torch.memory_format | None:
    """That with which a copy of a channels-last slice gets the node's strides."""
    axes = range(value(node).ndim)
    formats = {(*axes,): torch.contiguous_format, (0, *axes[2:], 1): torch.preserve_format}
    return formats.get(tuple(order_of(value(node).stride())))


def _parts(cat: fx.Node) -> list[fx.Node]:
    """With inner concatenations taken apart, and with all the pieces of a split tensor put together again."""
    parts: list[fx.Node] = []
    for part in map(uncopied, cat.args[0]):
        parts += _parts(part) if _joins_channels(part) else [part]
    joined: list[fx.Node] = []
    for whole, run in itertools.groupby(parts, lambda part: (own := channels_of(part)) and own.whole):
        pieces = list(run)
        ranges = [own[1:] for own in map(channels_of, pieces) if own]
        edges = [0, *itertools.chain(*ranges), whole and value(whole).shape[1]]
        joined += [uncopied(whole)] if whole and edges[::2] == edges[1::2] else pieces
    return joined


def _reads_slices(node: fx.Node) -> bool:
    """Whether the node needs no copy of an input that has gaps."""
    if node.target in (aten.clone.default, CONVERT, *SPLITS) or channels_of(node):
        return all(map(_reads_slices, node.users))
    return is_ungrouped(node) or is_fusible(node)


def _is_read_as_it_is(node: fx.Node) -> bool:
    """Whether something other than Inductor's kernels reads it as it is."""
    return any(
        _is_read_as_it_is(user)
        if user.target in (aten.clone.default, CONVERT)
        else not (is_fusible(user) or is_view(user))
        for user in node.users
    )


class _Buffer:
    def __init__(self, cat: fx.Node, parts: list[fx.Node]) -> None:
        self._parts, self._cats = parts, {cat: range(len(parts))}  # each with its places among the parts
        self._starts = list(itertools.accumulate((value(part).shape[1] for part in parts), initial=0))

    def take(self, cat: fx.Node, parts: list[fx.Node]) -> bool:
        """Take in another concatenation, if its parts lie side by side here."""
        for first in range(len(self._parts)):
            if self._parts[first : first + len(parts)] == parts:
                self._cats[cat] = range(first, first + len(parts))
                return True
        return False

    def saves_copies(self, movable: Collection[fx.Node]) -> bool:
        """Inductor would not store a lone `cat` that its own kernels read, but would take the parts from anywhere."""
        return (
            len(self._cats) > 1
            or any(map(_is_read_as_it_is, self._cats))
            or all(part in movable for part in self._parts)
        )

    def fill(self, movable: Collection[fx.Node], moved: dict[fx.Node, fx.Node]) -> None:
        """Add the nodes that write it. `moved` gets each tensor that is now to be read from it, with its new node.

        A `movable` part goes in at once, and its readers follow it there. Any other waits for its first `cat`.
        """
        steps = dict(self._cats)
        for place, part in enumerate(self._parts):
            if part in movable and part not in moved and self._parts.index(part) == place:
                steps[part] = range(place, place + 1)
        buffer, written = None, set[int]()
        for node, places in sorted(steps.items()):
            with node.graph.inserting_before(node.next):
                for place in sorted(set(places) - written):
                    buffer = emit(PLACE, self._parts[place], buffer, self._starts[place], self._starts[-1])
                written.update(places)
                view = Channels(buffer, self._starts[places.start], self._starts[places.stop]).added()
                moved[node] = emit(aten.clone.default, view, memory_format=_memory_format(node))
