"""What all compilations with the same options share: choices, layers and the summary."""

import functools
import os
from collections import Counter
from typing import Any, NamedTuple

import torch

from ...errors import ArgumentError
from ...ops import BUILDERS, Graph
from ...ops.tensor import channels_last_strides
from .. import private
from ..aten import ATTENTION, Call, require_cudnn
from ..choose import Chooser
from ..eager.router import Router
from ..lowering import RUN_INTO
from ..op import RUN, Layer, Run, layer_name, layers, quick_call
from ..peers import Peer
from ..tensors import in_order
from .fixed_sizes import FixedSizes
from .folded import constant_addresses


class Blueprint(NamedTuple):
    """A builder's arguments, and the `peer` that its plan must beat. The first input's shape may be left out."""

    op: str
    settings: dict[str, Any]
    peer: Peer
    words: str  # what it fuses, for the summary
    has_constant_filter: bool = False
    varies: bool = False  # whether the code is for other sizes too
    pitches: tuple[int, ...] = ()  # for each input and output, the channels of the buffer that it is a slice of, or 0

    def graph(self, shape: tuple[int, ...]) -> Graph:
        build = functools.partial(BUILDERS[self.op], *[shape] * ("x" not in self.settings), **self.settings)
        if not any(self.pitches):
            return build()
        packed = build()
        tensors = zip(packed.inputs + packed.outputs, self.pitches, strict=True)
        others = {each.name: channels_last_strides(each.shape, pitch) for each, pitch in tensors if pitch}
        return build(x_strides=others.pop("x", None), y_strides=others.pop("y", None), other_strides=others)


class Session:
    """Decides which fused graphs become layers, and runs them on plans."""

    prepares_weights = True  # whether to compute what depends only on weights once, or in one kernel

    def __init__(
        self,
        chooser: Chooser,
        constant_weights: bool,
        is_portable: bool = False,
        at_run_time: Chooser | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        """Code that `is_portable` needs none of Inductor's caches, and its layers' names clash with no others.

        `at_run_time` chooses for the sizes that compiled code meets later.
        """
        self.chooser, self.constant_weights, self.is_portable = chooser, constant_weights, is_portable
        self._at_run_time, self.cuda_graphs = at_run_time or chooser, cuda_graphs
        self.first_step: Counter[str] | None = None  # the calls of each graph, by key, in its first compiled code
        self.fixed_sizes = FixedSizes()
        self.router = Router(chooser, os.urandom(8).hex() if is_portable else "", at_run_time)

    def takes(self, device: torch.device) -> bool:
        return self.router.takes(device)

    def compile_rest(self, module: torch.fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        if self.first_step is None:
            self.first_step = Counter(
                layers[node.args[0]].graph.key for node in module.graph.nodes if node.target in (RUN, RUN_INTO)
            )
        return private.compiler().compile_inner(module, inputs, **settings)

    def watch(self, modules: list[torch.nn.Module]) -> None:
        self.router.watch(modules)

    def note(self, subject: str, reason: str, on_plan: bool = False) -> None:
        self.router.note(((subject, "plan" if on_plan else "PyTorch", reason),))

    def accept(self, blueprint: Blueprint, shape: tuple[int, ...], device: torch.device) -> str | None:
        """The name of a new layer for the graph, or None if its plan loses at this size."""
        graph = self._graph(blueprint, shape)
        wins = self._run_on_plan(self.chooser, blueprint, graph, device)
        # Code for sizes that vary takes over from that for tuned sizes, which must keep their plans.
        if wins or (blueprint.varies and self.chooser.wins_only_elsewhere(graph, device.index)):
            return self.layer_for(blueprint, graph, device)
        return None

    def layer_for(self, blueprint: Blueprint, graph: Graph, device: torch.device) -> str:
        """Register a layer. Its name is the same in the next process, so that Inductor's cache can hit."""
        name = layer_name([graph.key, blueprint.peer, blueprint.has_constant_filter], device, self.router.name)
        if name not in layers:
            self.add_layer(name, blueprint, graph)
        return name

    def add_layer(self, name: str, blueprint: Blueprint, graph: Graph) -> None:
        layers[name] = Layer(graph, functools.partial(self._choose, blueprint), resizable=True)

    def add_attention(self, name: str, graph: Graph, settings: dict[str, Any], order: list[int]) -> None:
        """Register a layer for attention of any size. Its result's dimensions have this order in memory."""

        def run(*operands: torch.Tensor) -> torch.Tensor:
            return in_order(self._attend(operands, settings), order)

        layers[name] = Layer(graph, lambda shape, device: (run, True), resizable=True, keeps_strides=True)

    def expect_attention(self, call: Call) -> None:
        """Tune the call at the size that is being compiled, from which later sizes borrow."""
        self.router.layers_for(call, {})

    def _attend(self, operands: tuple[torch.Tensor, ...], settings: dict[str, Any]) -> torch.Tensor:
        return self.router.call(ATTENTION, operands, settings)

    def needs_notice(self, blueprint: Blueprint, shape: tuple[int, ...]) -> bool:
        return self.chooser.needs_notice(self._graph(blueprint, shape))

    def expect(self, layers: list[tuple[Blueprint, tuple[int, ...]]], device: torch.device) -> None:
        self._expect(self.chooser, layers, device)

    def _expect(self, chooser: Chooser, layers: list[tuple[Blueprint, tuple[int, ...]]], device: torch.device) -> None:
        chooser.expect(
            {blueprint.graph(shape): blueprint.has_constant_filter for blueprint, shape in layers}, device.index
        )

    def _run_on_plan(self, chooser: Chooser, blueprint: Blueprint, graph: Graph, device: torch.device) -> Run | None:
        """The call of the graph's plan, or None if PyTorch is faster. The outcome goes into the summary."""
        capturing = torch.cuda.is_current_stream_capturing()
        choice = chooser.choice(graph, device.index, blueprint.peer, blueprint.has_constant_filter, capturing)
        if choice.miss:
            raise choice.miss
        self.note(repr(graph), f"{blueprint.words}; {choice.reason}", bool(choice.plan))
        return choice.plan and quick_call(choice.plan, constant_addresses)

    def _choose(self, blueprint: Blueprint, shape: tuple[int, ...], device: torch.device) -> tuple[Run | None, bool]:
        """The call of the layer's plan at this size or None, and whether that choice holds for later calls."""
        try:
            graph = self._graph(blueprint, shape)
        except ArgumentError as error:
            self.note(f"{blueprint.op}({list(shape)})", str(error))
            return None, True
        self._expect(self._at_run_time, [(blueprint, shape)], device)
        run = self._run_on_plan(self._at_run_time, blueprint, graph, device)
        return run, bool(run) or device.type != "cuda" or not torch.cuda.is_current_stream_capturing()

    def _graph(self, blueprint: Blueprint, shape: tuple[int, ...]) -> Graph:
        """The graph at this size. Raises ArgumentError with the reason if PyTorch must run it."""
        require_cudnn(blueprint.op)
        return blueprint.graph(shape)
