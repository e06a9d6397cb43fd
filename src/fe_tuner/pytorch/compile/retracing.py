"""Has Dynamo trace one of its own graphs again, as the program runs, for other sizes or with gradients."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...gpu.system.versions import release
from .. import private
from .nodes import annotations, name_of
from .prepare import all_nodes, example, is_a_checkpoint

Compiled = Callable[..., Any]
Backend = Callable[[fx.GraphModule, Sequence[Any]], Compiled]

# The calls with no tensor that each release can trace. It would run another one, and fail with that mode left on.
_KNOWN_SINCE = {
    (2, 9): ("_set_grad_enabled", "_log_api_usage_once"),
    (2, 11): ("_backend_from_string", "_sdpa_kernel"),
    (2, 13): ("_enter_autocast", "_exit_autocast"),
}
_KNOWN_SWITCHES = {name for since, own in _KNOWN_SINCE.items() if release(torch.__version__) >= since for name in own}


def can_be_retraced(module: fx.GraphModule) -> bool:
    """Whether Dynamo would make the same of the graph a second time."""
    return bool(private.retracing()) and all(map(_survives, all_nodes(module)))


def _survives(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return all(map(is_a_checkpoint, node.users))
    is_a_switch = node.op == "call_function" and all(example(each) is None for each in (node, *node.all_input_nodes))
    if is_a_switch:
        return name_of(node) in _KNOWN_SWITCHES
    return node.op != "call_module" and not annotations(node)


def new_function(module: fx.GraphModule) -> Compiled:
    """The graph as a function. Dynamo would never trace one that was made while it compiled."""
    graph = copy.deepcopy(module.graph)
    for node in graph.find_nodes(op="call_function", target=torch.sym_sum):  # it cannot be traced for fixed sizes
        node.target, node.args = sum, node.args if isinstance(node.args[0], list | tuple) else (node.args,)
    return fx.GraphModule(module, graph).forward


def retraced(module: fx.GraphModule, backend: Backend, **settings: Any) -> Compiled:
    """`torch.compile` of the graph, for compiled code to call. Dynamo counts its compilations apart from others."""
    compiled = torch.compile(new_function(module), backend=backend, **settings)

    def run(*inputs: Any) -> Any:
        private.take_back_a_step()  # or a CUDA graph of Inductor's could overwrite what an earlier region gave
        return compiled(*inputs)

    return run
