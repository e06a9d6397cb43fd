"""Runs one kind of call pass by pass, each pass on a plan or on PyTorch, and computes its gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...ops import Graph
from ...plans.plan import GraphPlan
from .. import native
from ..aten import Call
from ..choose import Choice
from ..op import RUN, Layer, Run, checked_call, layer_name, layers, quick_call
from ..switches import switches_for
from ..tensors import fits, fitted, laid_out


class Route:
    """A call of which at least one pass has a plan. `apply` runs it on operands that are like `operands`.

    Unless it is `eager`, each pass on a plan is a call of the operator, for a compiler to trace. PyTorch's passes are
    traced as they are, so that the compiler can fuse them. The layers' names end with `owner`.
    """

    def __init__(
        self, call: Call, choices: dict[str, Choice], operands: Sequence[torch.Tensor], eager: bool, owner: str = ""
    ) -> None:
        self.call, self.layer_names = call, {} if eager else add_layers(call, choices, owner)
        self._layers: dict[str, Run] = {name: partial(_call_operator, own) for name, own in self.layer_names.items()}
        for name, choice in choices.items():
            if eager and (choice.plan or choice.miss):
                # The forward pass's operands have been checked, but a saved tensor's `.data` may change after it.
                call_of = quick_call if name == "forward" else _checking_call
                self._layers[name] = _layer(call.graphs[name], choice, call_of)
        wanted = call.graphs["forward"].inputs
        self._unfit = [(place, wanted[place]) for place, t in enumerate(operands) if not fits(t, wanted[place])]
        self._forward: Run = partial(Differentiable.apply, self)
        if eager and not call.needs_grad and (plan := choices["forward"].plan):
            self._forward = quick_call(plan)  # the router has checked the switches, and catches a lack of memory
        self._result = native.result_of(call)
        is_direct = self._result.has_strides(call.graphs["forward"].outputs[0].strides) and not call.added_dimensions
        self.apply: Run = self._forward if is_direct and not self._unfit else self._fit_and_apply

    def _fit_and_apply(self, *operands: torch.Tensor) -> torch.Tensor:
        tensors = list(operands)
        for place, wanted in self._unfit:
            tensors[place] = fitted(tensors[place], wanted)
        result = laid_out(self._forward(*tensors), self._result)
        return result[0] if self.call.added_dimensions else result

    def run(self, name: str, *tensors: torch.Tensor) -> Any:
        """Run one pass. With grad mode on, a second derivative is wanted, which only PyTorch's convolution has."""
        layer = self._layers.get(name)
        if layer is None or torch.is_grad_enabled():
            return native.convolution(self.call.graphs[name], *tensors)
        return layer(*tensors)

    def gradients(self, saved: Sequence[torch.Tensor], grad: torch.Tensor) -> list[torch.Tensor | None]:
        """The gradient of each operand. `saved` has the operands, then attention's results."""
        graphs = self.call.graphs
        grad = laid_out(grad, graphs["forward"].outputs[0])
        if self.call.function.op == "sdpa":
            q, k, v, *mask, o, stats = saved
            return [*self.run("backward", q, k, v, o, grad, stats, *mask), None][: 3 + len(mask)]
        x, w, *bias = saved
        factors = (x, grad) if graphs["forward"].op == "conv" else (grad, x)
        dx = self.run("dgrad", grad, w) if "dgrad" in graphs else None
        dw = self.run("wgrad", *factors) if "wgrad" in graphs else None
        return [dx, dw, *(grad.sum((0, *range(2, grad.ndim))) if b.requires_grad else None for b in bias)]


def _checking_call(plan: GraphPlan) -> Run:
    return partial(checked_call, plan)


def _layer(graph: Graph, choice: Choice, call_of: Callable[[GraphPlan], Run]) -> Layer:
    """A layer that runs the chosen plan, or PyTorch while the switches differ from those of the choice."""
    switches = switches_for(graph)

    def choose(shape: tuple[int, ...], device: torch.device) -> tuple[Run | None, bool]:
        # Attention keeps its plans, since its backward pass needs the statistics of its own forward pass.
        if not graph.op.startswith("sdpa") and switches_for(graph) != switches:
            return None, True
        if choice.miss:
            raise choice.miss
        return choice.plan and call_of(choice.plan), True

    return Layer(graph, choose)


def add_layers(
    call: Call, choices: dict[str, Choice], owner: str, names: dict[str, str] | None = None
) -> dict[str, str]:
    """Register a layer for compiled code for each pass that needs one, or in `names`. Returns their names by pass."""
    if names is None:
        needed = {name: graph for name, graph in call.graphs.items() if choices[name].plan or choices[name].miss}
        names = {name: layer_name([g.key, repr(switches_for(g))], call.device, owner) for name, g in needed.items()}
    for name, layer in names.items():
        layers[layer] = _layer(call.graphs[name], choices[name], quick_call)
    return names


def _call_operator(name: str, *tensors: torch.Tensor) -> Any:
    results = RUN(name, list(tensors), [])
    return results[0] if len(results) == 1 else tuple(results)


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """A route under autograd. A compiler traces through it, so the operator needs no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, route: Route, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.route, result = route, route.run("forward", *tensors)
        results = result if type(result) is tuple else ()
        ctx.save_for_backward(*tensors, *results)
        return results[0] if results else result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        route = ctx.route
        if route.call.function.op == "sdpa" and torch.is_grad_enabled():
            return _backward_once(ctx, grad)
        return None, *route.gradients(ctx.saved_tensors, grad)


# As with PyTorch's own fused attention, asking for a second derivative is an error.
_backward_once = torch.autograd.function.once_differentiable(Differentiable.backward)
