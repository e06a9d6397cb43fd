"""The backend inside `recording()`: it gives its graphs to the recorder, and tunes and compiles nothing."""

import copy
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
from ..lowering import RUN_INTO, placing
from ..op import RUN, Run, by_pytorch, run_layer
from ..record.recorder import Recorder
from . import meta_autocast, prepare
from .attention import varying
from .nodes import aten
from .session import Blueprint, Session

_PASSES = {"conv_dgrad": "dgrad", "conv_wgrad": "wgrad"} | {
    f"{kind}_norm_backward": "backward" for kind in ("batch", "group")
}


class Rehearsal(Session):
    """A session that accepts each pattern's first proposal, on any device, and runs it with PyTorch."""

    prepares_weights = False

    def __init__(self, chooser: Chooser, constant_weights: bool) -> None:
        super().__init__(chooser, constant_weights)
        self.accepted: list[Graph] = []
        self.was_moved = False  # off the meta device, for autocast's sake

    def accept(self, blueprint: Blueprint, shape: tuple[int, ...], device: torch.device) -> str | None:
        name = super().accept(blueprint, shape, device)
        self.accepted.append(blueprint.graph(shape))
        return name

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
        for node in module.graph.find_nodes(op="call_function", target=RUN_INTO):
            node.target = placing(run_layer)
        if self.was_moved:
            meta_autocast.move_back(module.graph)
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
    trains, rehearsal = prepare.trains(module), Rehearsal(session.chooser, session.constant_weights)
    _restore_intercepted_calls(module)
    as_it_is = copy.deepcopy(module).forward
    with _recorder().paused():
        rehearsal.was_moved = meta_autocast.move_to_autocast(module)
        calls = _calls_of_attention(module, trains)
        run = rewritten(rehearsal)

    def run_and_record(*inputs: Any) -> Any:
        for call in calls:
            _recorder().record(ATTENTION.name, call)
        # A forward pass records the backward pass too, which the program need not run.
        for graph in rehearsal.accepted if trains else ():
            _recorder().add(graph, session.chooser.options_for(graph, False), _PASSES.get(graph.op, "forward"))
        with _recorder().paused():
            results = None if trains else run(*inputs)
            # The code that follows was traced for the dtypes that the meta device gives.
            return as_it_is(*inputs) if trains or rehearsal.was_moved else results

    return run_and_record


def _restore_intercepted_calls(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target is compiled.call:
            node.target, node.args = FUNCTIONS[node.args[1]].original, node.args[2:]
    module.recompile()


def _calls_of_attention(module: fx.GraphModule, trains: bool) -> list[Call | str]:
    """Describe the calls that `prepare.route_attention` would route."""
    calls = []
    for node in prepare.calls_of_attention(module):
        if trains or not varying(node):  # or else its layer records each size
            args, kwargs, result = fx.map_arg((node.args, node.kwargs, node), prepare.example)
            with torch.set_grad_enabled(result.requires_grad):
                calls.append(describe(ATTENTION, *split(ATTENTION, args, kwargs), result.dtype))
    return calls
