"""The backend inside `recording()`: it gives its graphs to the recorder, and tunes and compiles nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ...ops import Graph
from .. import private
from ..aten import ATTENTION, FUNCTIONS, Call, describe, split
from ..choose import Chooser
from ..eager import compiled
from ..eager.interception import current
from ..op import RUN, Run, by_pytorch, run_layer
from ..record.recorder import Recorder
from . import prepare
from .attention import varying
from .nodes import aten
from .session import Blueprint, Session


class Rehearsal(Session):
    """A session that accepts each pattern's first proposal, on any device, and runs it with PyTorch."""

    prepares_weights = False

    def takes(self, device: torch.device) -> bool:
        return True

    def watch(self, modules: list[torch.nn.Module]) -> None:
        """Do nothing, so that a recording does not show in a model's summary."""

    def needs_notice(self, blueprint: Blueprint, shape: tuple[int, ...]) -> bool:
        return False

    def _expect(self, chooser: Chooser, layers: list[tuple[Blueprint, tuple[int, ...]]], device: torch.device) -> None:
        """Do nothing, since nothing will be tuned."""

    def expect_attention(self, call: Call) -> None:
        """Do nothing, since nothing will be tuned."""

    def _attend(self, operands: tuple[torch.Tensor, ...], settings: dict[str, Any]) -> torch.Tensor:
        _recorder().record(ATTENTION.name, describe(ATTENTION, operands, ((), settings), None))
        return ATTENTION.original(*operands, **settings)

    def compile_rest(self, module: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        for node in module.graph.find_nodes(op="call_function", target=RUN):
            node.target = run_layer  # on the meta device, the operator would only work out its result's shape
        return interpreted(module)

    def _run_on_plan(self, chooser: Chooser, blueprint: Blueprint, graph: Graph, device: torch.device) -> Run:
        def run(*tensors: torch.Tensor) -> Any:
            _recorder().add(graph, chooser.options_for(graph, blueprint.has_constant_filter))
            return by_pytorch(graph, *tensors)

        return run


def interpreted(module: fx.GraphModule) -> Run:
    """A function that runs a rewritten graph as it is, in the place of Inductor's code."""
    # Inductor does the same. A decomposition may lay its result out in another way than the operator did.
    for node in module.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    module.recompile()
    return private.boxed(lambda arguments: module(*arguments))


def _recorder() -> Recorder:
    assert isinstance(current.handler, Recorder)
    return current.handler


def recorded(module: fx.GraphModule, session: Session, rewritten: Callable[[Session], Run]) -> Run:
    """A function that runs Dynamo's graph and records it, at each call. `rewritten` compiles it with a session."""
    trains = prepare.trains(module)
    calls = _routed_calls(module, convolutions=trains)
    with _recorder().paused():
        run = module.forward if trains else rewritten(Rehearsal(session.chooser, session.constant_weights))

    def run_and_record(*inputs: Any) -> Any:
        for name, call in calls:
            _recorder().record(name, call)
        with _recorder().paused():
            return run(*inputs)

    return run_and_record


def _routed_calls(module: fx.GraphModule, convolutions: bool) -> list[tuple[str, Call | str]]:
    """Describe the calls that `prepare.route_calls` would route, after restoring those that were intercepted."""
    for node in module.graph.nodes:
        if node.target is compiled.call:
            node.target, node.args = FUNCTIONS[node.args[1]].original, node.args[2:]
    module.recompile()
    calls = []
    for node, name in prepare.calls_to_route(module, convolutions):
        if not convolutions and varying(node):  # its layer records each size
            continue
        args, kwargs, result = fx.map_arg((node.args, node.kwargs, node), prepare.example)
        with torch.set_grad_enabled(result.requires_grad):
            calls.append((name, describe(FUNCTIONS[name], *split(FUNCTIONS[name], args, kwargs), result.dtype)))
    return calls
