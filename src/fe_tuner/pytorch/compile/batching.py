"""Computes many small tensors in one kernel instead of one each, by passing them through a `foreach` operator."""

import torch
from torch import fx

from ..aten import has_symbolic_sizes
from .fusing.growth import is_stored
from .nodes import CONVERT, aten, emit, has_streams, is_layer, is_tensor, is_view, item, value
from .weights import Weights

_LARGEST = 2**22  # elements. A larger operand gains nothing, and would be kept in memory for longer
_FEWEST = 4


def batch_preparations(graph: fx.Graph, weights: Weights) -> None:
    """With live weights, those are the layers' folded operands, and the weights that autocast casts for products."""
    operands = dict.fromkeys(operand for layer in filter(is_layer, graph.nodes) for operand in layer.args[1][1:])
    casts = dict.fromkeys(filter(_is_cast_for_a_product, graph.nodes))
    operands = {node: None for node in operands if not (is_view(node) and node.args[0] in casts)} | casts
    small = [
        node for node in operands if weights.decide(node) and _is_computed(node) and value(node).numel() <= _LARGEST
    ]
    if len(small) < _FEWEST or len({value(node).device for node in small}) > 1:
        return
    if has_streams(graph):  # a layer's stream would not wait for that kernel
        return
    needed = set(small)
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    # All else must come after the batch, to read its results.
    calls = [node for node in graph.nodes if node.op != "placeholder"]
    first = next(node for node in calls if node not in needed)
    for node in filter(needed.__contains__, calls):
        first.prepend(node)
    _batch(small, first)


def _is_cast_for_a_product(node: fx.Node) -> bool:
    readers = [each for user in node.users for each in (user.users if user.target is aten.permute.default else [user])]
    is_a_cast = node.target is CONVERT and node.args[0].op == "placeholder"
    return is_a_cast and any(
        each.target in (aten.addmm.default, aten.mm.default, aten.convolution.default) for each in readers
    )


def batch_results(graph: fx.Graph) -> None:
    """In training, those are the buffers' new values, and the weights' gradients as they are cast."""
    if has_streams(graph):
        return
    batch: list[fx.Node] = []
    for node in [*filter(_is_a_small_result, graph.nodes), None]:
        is_full = sum(value(each).numel() for each in batch) > _LARGEST
        if batch and (not node or is_full or value(node).device != value(batch[0]).device):
            if len(batch) >= _FEWEST and all(batch[-1] < user for each in batch for user in each.users):
                _batch(batch, batch[-1].next)
            batch = []
        batch += [node] if node else []


def _is_a_small_result(node: fx.Node) -> bool:
    is_pointwise = node.target is CONVERT or torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not (is_pointwise and is_tensor(node) and node.users) or has_symbolic_sizes([value(node)]):
        return False
    if all(user.target is aten.copy_.default and user.args[0] is not node for user in node.users):
        return value(node).ndim <= 1
    is_a_cast = node.target is CONVERT and is_stored(node.args[0])
    return is_a_cast and all(user.op == "output" for user in node.users) and value(node).numel() <= _LARGEST


def _batch(nodes: list[fx.Node], before: fx.Node) -> None:
    with before.graph.inserting_before(before):
        batch = emit(aten._foreach_mul.Scalar, nodes, 1)
        for place, node in enumerate(nodes):
            node.replace_all_uses_with(item(batch, place), batch.__lt__)


def _is_computed(node: fx.Node) -> bool:
    if getattr(node.target, "is_view", False):
        return _is_computed(node.args[0])
    return node.op != "placeholder"
