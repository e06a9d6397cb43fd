"""The backend inside `recording()`: it notes the graphs that it would run, and tunes and compiles nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ...ops import Graph
from ..aten import FUNCTIONS, Call
from ..eager import compiled
from ..eager.interception import current
from ..record.recorder import Recorder, described
from . import prepare
from .layers import Run, is_layer, layer_by_pytorch, run_layer
from .session import Fused, Session


class Rehearsal(Session):
    """Takes each pattern's first proposal, on any device, and lets PyTorch run it."""

    prepares_weights = False

    def takes(self, device: torch.device) -> bool:
        return True

    def watch(self, modules: list[torch.nn.Module]) -> None:
        """A rehearsal is no part of a model's summary."""

    def needs_notice(self, fused: Fused, shape: tuple[int, ...]) -> bool:
        return False

    def expect(self, layers: list[tuple[Fused, tuple[int, ...]]], device: torch.device) -> None:
        """Nothing will be tuned."""

    def compile_rest(self, module: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        for node in filter(is_layer, module.graph.nodes):
            node.target = run_layer  # on the meta device, the operator would only work out its result's shape
        module.recompile()

        def run(arguments: list[Any]) -> Any:
            return module(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _run_on_plan(self, fused: Fused, graph: Graph, device: torch.device) -> Run:
        def run(*tensors: torch.Tensor) -> torch.Tensor:
            recorder = _recorder()
            options = self.chooser.options_for(graph, fused.has_constant_filter)
            recorder.trace._add(recorder.place(), "forward", graph, options)
            return layer_by_pytorch(graph, *tensors)

        return run


def _recorder() -> Recorder:
    assert isinstance(current.handler, Recorder)
    return current.handler


def recorded(module: fx.GraphModule, session: Session, rewritten: Callable[[Session], Run]) -> Run:
    """What runs Dynamo's graph, and records it at each call. `rewritten` compiles the graph with a session."""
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
    """The calls that `prepare.route_calls` would route. Those that a recording has intercepted are spelt as before."""
    for node in module.graph.nodes:
        if node.target is compiled.call:
            node.target, node.args = FUNCTIONS[node.args[1]].original, node.args[2:]
    module.recompile()
    calls = []
    for node, name in prepare.calls_to_route(module, convolutions):
        args, kwargs, result = fx.map_arg((node.args, node.kwargs, node), lambda each: each.meta["example_value"])
        with torch.set_grad_enabled(result.requires_grad):
            calls.append((name, described(FUNCTIONS[name], args, kwargs, result.dtype, casts=True)))
    return calls
