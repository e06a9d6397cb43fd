"""Which of a graph's nodes depend on the model's parameters and buffers alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import private
from .nodes import IS_FIXED, aten, is_tensor, value

_UNFORESEEABLE = (torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)

Kind = tuple[torch.dtype, int]  # a tensor's dtype and number of dimensions


def weights_among(module: fx.GraphModule, inputs: Sequence[Any], constant: bool) -> list[Kind | None]:
    """For each input that AOTAutograd will give to its graph: its kind if it is a weight, or None.

    A weight is a parameter or a buffer that the code takes from a module. Any other Parameter may be an input that
    changes, so it counts only where the weights are live.
    """
    own = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    found = [tensor for _, tensor in own]
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs):
        is_a_modules = private.compiler().is_a_modules_own(private.source_of(node))
        found.append(given if is_a_modules or (isinstance(given, torch.nn.Parameter) and not constant) else None)
    return [(each.dtype, each.ndim) if isinstance(each, torch.Tensor) else None for each in found]


class Weights:
    """Tells which nodes depend only on weights. `given` is the result of `weights_among`."""

    def __init__(self, graph: fx.Graph, given: Sequence[Kind | None]) -> None:
        self.given, placeholders = given, graph.find_nodes(op="placeholder")
        pairs = [(node, kind) for node, kind in zip(placeholders, given) if kind]
        # AOTAutograd merges inputs that share memory, and unpacks subclasses. Then it is unknown which is which.
        if len(placeholders) != len(given) or not all(_is_of_kind(node, kind) for node, kind in pairs):
            pairs = []
        self._known = {node: True for node, _ in pairs if value(node).is_floating_point() and not _varies(node)}

    def decide(self, node: fx.Node) -> bool:
        """Whether the node's value depends only on weights."""
        if node not in self._known:
            for each in node.graph.nodes:  # in order, since recursion would go as deep as the model
                if each not in self._known:
                    inputs = each.all_input_nodes
                    follows = bool(inputs) and all(map(self._known.__getitem__, inputs)) and _is_plain_call(each)
                    self._known[each] = follows or IS_FIXED in each.meta
        return self._known[node]


def _is_of_kind(node: fx.Node, kind: Kind) -> bool:
    return is_tensor(node) and (value(node).dtype, value(node).ndim) == kind


def _varies(node: fx.Node) -> bool:
    """Whether the graph changes this input, or a size of it varies."""
    written = any(user.target is aten.copy_.default and user.args[0] is node for user in node.users)
    return written or not all(isinstance(size, int) for size in value(node).shape)


def _is_plain_call(node: fx.Node) -> bool:
    if node.op != "call_function" or not is_tensor(node) or node.is_impure():
        return False
    is_own = getattr(node.target, "namespace", None) in ("aten", "prims")
    return is_own and not any(tag in node.target.tags for tag in _UNFORESEEABLE)
