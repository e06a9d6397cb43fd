"""Lets a recording on the meta device follow autocast, which casts only the tensors of its own device.

Dynamo's graph is traced as if on that device, and what results is put back on the meta device to run.
"""

from typing import Any

import torch
from torch import fx

from .. import private
from .nodes import name_of
from .prepare import example


def move_to_autocast(module: fx.GraphModule) -> bool:
    """Begin the graph with a copy of each meta input to the device that autocast is on for. Returns whether it did."""
    graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
    entered = [node.args[0] for node in graph.nodes if name_of(node) == "_enter_autocast"]
    device = next((kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind) or kind in entered), None)
    on_meta = [node for node in placeholders if getattr(example(node), "is_meta", False)]
    if not (device and on_meta):
        return False
    _change_device(graph, "meta", device)
    for node in on_meta:
        with graph.inserting_after(placeholders[-1]):
            moved = graph.call_method("to", (node, device))
        node.replace_all_uses_with(moved, lambda user, moved=moved: user is not moved)
    module.recompile()
    grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())  # to restore, since the graph may change it
    with example(on_meta[0]).fake_mode, private.dynamo().with_symbolic_sizes(), grad_mode:
        _Examples(module).run(*map(example, placeholders))
    return True


def move_back(graph: fx.Graph) -> None:
    """Make a graph of ATen's operators, which was traced after `move_to_autocast`, run on the meta device."""
    for device in ("cuda", "cpu"):
        _change_device(graph, device, "meta")


def _change_device(graph: fx.Graph, old: str, new: str) -> None:
    def changed(argument: Any) -> Any:
        return torch.device(new) if isinstance(argument, torch.device) and argument.type == old else argument

    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), changed)


class _Examples(fx.Interpreter):  # type: ignore[misc]
    """Gives each node a new example value."""

    def run_node(self, node: fx.Node) -> Any:
        node.meta["example_value"] = result = super().run_node(node)
        return result
