"""How one kind of call runs, pass by pass, and how its gradients follow from those passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...errors import ArgumentError
from ...gpu.runtime.arrays import torch_library
from ...plans.plan import unchecked_call
from .. import native
from ..aten import Call
from ..choose import Choice
from ..memory import warn_of_low_memory
from ..switches import numerics
from ..tensors import copied, fits, fitted, laid_out

Run = Callable[..., Any]


class Route:
    """A call of which at least one pass has a plan."""

    def __init__(self, call: Call, choices: dict[str, Choice], operands: Sequence[torch.Tensor]) -> None:
        self.call, self.choices, self._attention = call, choices, call.function.op == "sdpa"
        self.numerics = numerics()
        wanted = call.graphs["forward"].inputs
        self._unfit = [(place, wanted[place]) for place, t in enumerate(operands) if not fits(t, wanted[place])]
        self._forward: Run = partial(self.run, "forward")
        if call.needs_grad:
            self._forward = partial(Differentiable.apply, (self, self.run, self.run_later))
        elif plan := choices["forward"].plan:
            self._forward = unchecked_call(plan, torch_library(), self._forward)
        # Takes operands that are known to be like these, and gives the call's result.
        self.apply: Run = self._fit_and_apply if self._unfit or call.added_dimensions else self._forward

    def fitted(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = list(operands)
        for place, wanted in self._unfit:
            tensors[place] = fitted(tensors[place], wanted)
        return tensors

    def _fit_and_apply(self, *operands: torch.Tensor) -> torch.Tensor:
        result = self._forward(*self.fitted(operands))
        return result[0] if self.call.added_dimensions else result

    def run(self, name: str, *tensors: torch.Tensor) -> Any:
        plan, miss = (choice := self.choices[name]).plan, choice.miss
        if miss:
            raise miss
        if plan is None:
            return native.convolution(self.call.graphs[name], *tensors)
        try:
            try:
                return plan(*tensors)
            except ArgumentError:  # a view may start at any address
                return plan(*map(copied, tensors, plan.graph.inputs))
        except torch.OutOfMemoryError:
            if getattr(self.call.graphs[name], "stats", False) and name == "forward":  # which PyTorch does not give
                raise
        warn_of_low_memory()
        graph = self.call.graphs[name]
        with torch.set_grad_enabled(self._attention and name == "backward"):
            result = native.prepared_call(graph, [tensor.detach() for tensor in tensors])()
        return tuple(map(laid_out, result, graph.outputs)) if type(result) is tuple else result

    def run_later(self, name: str, *tensors: torch.Tensor) -> Any:
        """`run`, but by PyTorch if the switches have changed since the choice, or a second derivative is wanted."""
        if self._attention or not (torch.is_grad_enabled() or numerics() != self.numerics):
            return self.run(name, *tensors)
        return native.convolution(self.call.graphs[name], *tensors)

    def run_laid_out(self, name: str, *tensors: torch.Tensor) -> Any:
        """`run_later`, with the result in the graph's strides even if PyTorch made it."""
        result = self.run_later(name, *tensors)
        return result if type(result) is tuple else laid_out(result, self.call.graphs[name].outputs[0])

    def unchecked(self, name: str) -> Run:
        """`run_laid_out` for a caller that vouches for shapes, dtypes and strides."""
        plan, checked = self.choices[name].plan, partial(self.run_laid_out, name)
        quick = unchecked_call(plan, torch_library(), checked) if plan else checked

        def run(*tensors: torch.Tensor) -> Any:
            if numerics() == self.numerics:
                try:
                    return quick(*tensors)
                except torch.OutOfMemoryError:
                    pass
            return checked(*tensors)

        return run

    def gradients(self, run: Run, saved: Sequence[torch.Tensor], grad: torch.Tensor) -> list[torch.Tensor | None]:
        """The gradient of each operand. `saved` has the operands, then attention's results."""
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


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """A route under autograd. `ways` has the route, what runs its forward pass, and what runs the others."""

    @staticmethod
    def forward(ctx: Any, ways: tuple[Route, Run, Run], *tensors: torch.Tensor) -> torch.Tensor:
        ctx.route, run, ctx.run_later = ways
        result = run("forward", *tensors)
        results = result if type(result) is tuple else ()
        ctx.save_for_backward(*tensors, *results)
        return results[0] if results else result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        route = ctx.route
        if route.call.function.op == "sdpa" and torch.is_grad_enabled():
            return _backward_once(ctx, grad)
        return None, *route.gradients(ctx.run_later, ctx.saved_tensors, grad)


# As with PyTorch's own fused attention, asking for a second derivative is an error.
_backward_once = torch.autograd.function.once_differentiable(Differentiable.backward)
