"""The backend with each graph's float64 definition in the place of its plan, for the CPU."""

import torch
from entries import entry
from gpu import oracle
from torch_cases import StandInPlan

from fe_tuner.cache import open_store
from fe_tuner.pytorch.choose import Choice, Chooser
from fe_tuner.pytorch.compile import backend, compile_in
from fe_tuner.pytorch.compile.session import Session
from fe_tuner.pytorch.eager.router import Router
from fe_tuner.pytorch.tensors import apart, copied, fits
from fe_tuner.search.options import Options


class _Router(Router):
    """Gives a plan to attention in inference."""

    def __init__(self, session):
        super().__init__(session.chooser, session.router.name)
        self._session = session

    def takes(self, device):
        return True

    def _choices(self, call, eager):
        takes = not call.needs_grad and self._session.wins(call.graphs["forward"])
        return {name: Choice(StandInPlan(g, self._run) if takes else None, "") for name, g in call.graphs.items()}

    def _run(self, graph, *tensors):
        self._session.passes += 1
        self._session.attended.append(graph)
        return oracle.expected(graph, tensors)[0]


class ByDefinition(Session):
    """Takes the graphs for which `wins` holds. It counts the `calls` of layers, and the `passes` of attention."""

    def __init__(self, constant_weights=False, wins=lambda graph: True, chooser=None, is_portable=False):
        super().__init__(chooser or Chooser(Options(), open_store(None), "tune"), constant_weights, is_portable)
        self.router, self.expected, self.attended = _Router(self), [], []
        self.wins, self.graphs, self.peers, self.calls, self.passes = wins, [], [], 0, 0

    def needs_notice(self, blueprint, shape):
        return True

    def _expect(self, chooser, layers, device):
        self.expected = self.expected or [blueprint.graph(shape) for blueprint, shape in layers]

    def accept(self, blueprint, shape, device):
        if name := super().accept(blueprint, shape, device):
            self.graphs.append(blueprint.graph(shape))
            self.peers.append(blueprint.peer)
        return name

    def _run_on_plan(self, chooser, blueprint, graph, device):
        def run(*tensors, out=None):
            self.calls += 1
            assert all(map(fits, tensors, graph.inputs)), graph
            first, *others = map(copied, apart(oracle.expected, graph, tensors), graph.outputs)
            if out is not None:
                assert fits(out, graph.outputs[0]), graph
                return out.copy_(first)
            return (first, *others) if others else first

        self.note(repr(graph), blueprint.words, self.wins(graph))
        return run if self.wins(graph) else None

    def __call__(self, module, inputs, options=None):
        return compile_in(module, inputs, self, options or {})

    reset = staticmethod(backend.reset)

    def compile(self, model, **settings):
        return torch.compile(model, backend=self, **settings)


class WithEntries(ByDefinition):
    """Takes the place of the backend's own Session. To tune a graph, it stores a replay's entry under its key."""

    made, tuned = [], []

    def __init__(self, chooser, constant_weights, is_portable, at_run_time, cuda_graphs):
        super().__init__(constant_weights, lambda graph: graph.op != "group_norm", chooser, is_portable)
        self.made.append(self)

    def _run_on_plan(self, chooser, blueprint, graph, device):
        if not (store := self.chooser._store).entries(graph.key):
            self.tuned.append(graph)
            store.add(graph.key, entry(graph).encode())
        self.chooser._announce([graph], [Choice(None, "")])
        return super()._run_on_plan(chooser, blueprint, graph, device)
