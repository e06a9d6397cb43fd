"""How one kind of call runs, pass by pass, and how its gradients follow from those passes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError, CacheMiss
from ..plan import Plan
from . import native
from .calls import Call
from .switches import numerics
from .tensors import copied, fits, fitted, laid_out


class Choice(NamedTuple):
    """For one graph."""

    plan: Plan | None
    reason: str
    miss: CacheMiss | None = None  # to raise if the pass is ever run


Run = Callable[..., Any]  # takes the name of a pass, and its graph's inputs


class Route:
    """A call of which at least one pass has a plan."""

    def __init__(self, call: Call, choices: dict[str, Choice], args: Any, kwargs: Any) -> None:
        self.call, self._choices, self._numerics = call, choices, numerics()
        self._wanted = call.graphs["forward"].inputs
        self._names = call.function.parameters[: len(self._wanted)]
        self._unfit: list[int] = []
        operands = self.operands(args, kwargs)
        self._unfit = [place for place, pair in enumerate(zip(operands, self._wanted)) if not fits(*pair)]
        self._differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
        self._attention = call.function.op == "sdpa"

    def operands(self, args: Any, kwargs: Any) -> list[torch.Tensor]:
        tensors = [*args[: len(self._names)], *map(kwargs.get, self._names[len(args) :])]
        for place in self._unfit:
            tensors[place] = fitted(tensors[place], self._wanted[place])
        return tensors

    def __call__(self, args: Any, kwargs: Any) -> torch.Tensor:
        tensors = self.operands(args, kwargs)
        result = _Differentiable.apply(self, *tensors) if self._differentiable else self.run("forward", *tensors)
        return result[0] if self.call.added_dimensions else result

    def run(self, name: str, *tensors: torch.Tensor) -> Any:
        plan, _, miss = self._choices[name]
        if miss:
            raise miss
        if plan is None:
            return native.convolution(self.call.graphs[name], *tensors)
        try:
            return plan(*tensors)
        except ArgumentError:  # a view may start at any address
            return plan(*map(copied, tensors, plan.graph.inputs))

    def run_later(self, name: str, *tensors: torch.Tensor) -> Any:
        """Where the switches may have changed since the choice, or the result is to be differentiated again."""
        if self._attention or not (torch.is_grad_enabled() or numerics() != self._numerics):
            return self.run(name, *tensors)
        return native.convolution(self.call.graphs[name], *tensors)

    def gradients(self, run: Run, saved: Sequence[torch.Tensor], grad: torch.Tensor) -> list[torch.Tensor | None]:
        """One for each operand. `saved` has the operands and, for attention, the forward pass's results."""
        graphs = self.call.graphs
        grad = laid_out(grad, graphs["forward"].outputs[0])
        if self._attention:
            q, k, v, *mask, o, stats = saved
            return [*run("backward", q, k, v, o, grad, stats, *mask), None][: 3 + len(mask)]
        x, w, *bias = saved
        factors = (x, grad) if graphs["forward"].op == "conv" else (grad, x)
        dx = run("dgrad", grad, w) if "dgrad" in graphs else None
        dw = run("wgrad", *factors) if "wgrad" in graphs else None
        return [dx, dw, *(grad.sum((0, *range(2, grad.ndim))) if b.requires_grad else None for b in bias)]


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, route: Route, *tensors: torch.Tensor) -> torch.Tensor:
        result, ctx.route = route.run("forward", *tensors), route
        results = result if type(result) is tuple else ()
        ctx.save_for_backward(*tensors, *results)
        return results[0] if results else result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        route = ctx.route
        if route.call.function.op == "sdpa" and torch.is_grad_enabled():
            return _backward_once(ctx, grad)
        return None, *route.gradients(route.run_later, ctx.saved_tensors, grad)


# As with PyTorch's own fused attention, asking for a second derivative is an error.
_backward_once = torch.autograd.function.once_differentiable(_Differentiable.backward)
