"""Runs a model in evaluation mode as inference even without `no_grad`, for as long as nobody asks for a gradient.

Its outputs still have a `grad_fn`. A backward pass runs the graph again, and later calls then take the training path.
"""

import contextlib
import copy
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .. import private
from ..switches import autocast_dtype, is_checkpointed, is_transformed, random_state, restore_random_state
from .nodes import name_of
from .prepare import example
from .retracing import Backend, Compiled, can_be_retraced, new_function, retraced

log = logging.getLogger("fe_tuner")

_ABOUT_AUTOGRAD = {"_set_grad_enabled", "requires_grad_", "retain_grad", "register_hook", "backward", "grad"}


def lacks_no_grad(inputs: Sequence[Any]) -> bool:
    """Whether only parameters would have gradients, and all modules that hold some are in evaluation mode."""
    leaves = list(_leaves([each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]))
    if not (torch.is_grad_enabled() and leaves and all(isinstance(each, torch.nn.Parameter) for each in leaves)):
        return False
    # A slice of a container is a new module, which is in training mode.
    modules = [module for module in private.traced_modules() if list(module.parameters(recurse=False))]
    return bool(modules) and not any(module.training for module in modules) and not _is_special()


def deferred(module: fx.GraphModule, inputs: Sequence[Any], backend: Backend) -> Compiled:
    """Compile such a graph. `backend` takes one for training or for inference, as its nodes say."""
    if obstacle := _obstacle(module):
        _warn(obstacle)
        return backend(module, inputs)
    original, outputs = copy.deepcopy(module), module.graph.output_node().args[0]
    has_gradient = [getattr(example(node), "requires_grad", False) for node in outputs]
    for node in module.graph.nodes:
        if node.op != "placeholder" and isinstance(traced := example(node), torch.Tensor):
            node.meta["example_value"] = traced.detach()
    with torch.no_grad():
        return _Evaluation(backend(module, inputs), original, has_gradient, backend)


def _leaves(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The tensors to which a backward pass from these would give gradients."""
    yield from (tensor for tensor in tensors if tensor.is_leaf)
    seen = {tensor.grad_fn for tensor in tensors}
    waiting = list(filter(None, seen))
    while waiting:
        if hasattr(node := waiting.pop(), "variable"):
            yield node.variable
        new = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= new
        waiting += new


def _is_special() -> bool:
    return is_transformed() or is_checkpointed()


def _obstacle(module: fx.GraphModule) -> str | None:
    """Why the graph could not be run a second time, or its outputs could not come from one autograd.Function."""
    names = {*map(name_of, module.graph.nodes)}
    if names & _ABOUT_AUTOGRAD or module.graph.find_nodes(op="get_attr") or not can_be_retraced(module):
        return "it has autograd functions, hooks or modes of its own"
    given, returned = (
        [traced for traced in map(example, nodes) if isinstance(traced, torch.Tensor)]
        for nodes in (module.graph.find_nodes(op="placeholder"), module.graph.output_node().all_input_nodes)
    )
    if any(
        type(tensor) is not private.dynamo().FakeTensor or tensor.layout != torch.strided for tensor in given + returned
    ):
        return "it has tensors that are not plain"
    if any(tensor.is_inference() or private.version(tensor) for tensor in given):
        return "it changes an input or a buffer"
    ours, theirs = ({id(tensor.untyped_storage()) for tensor in tensors} for tensors in (returned, given))
    return "an output shares memory with another, or with an input" if len(ours - theirs) < len(returned) else None


@functools.cache
def _warn(obstacle: str) -> None:
    log.warning("a model in eval() was called without torch.no_grad(), and runs as in training, since %s", obstacle)


class _Evaluation:
    """The compiled graph: inference under autograd, until it turns out to be training."""

    def __init__(
        self, inference: Compiled, original: fx.GraphModule, has_gradient: list[bool], backend: Backend
    ) -> None:
        self.inference, self._module, self.has_gradient, self._backend = inference, original, has_gradient, backend
        self.trains, self._is_repeatable = False, False

    @functools.cached_property
    def original(self) -> Compiled:
        return new_function(self._module)

    @functools.cached_property
    def _training(self) -> Compiled:
        return retraced(self._module, self._backend)

    def __call__(self, *inputs: Any) -> Any:
        if self.trains or _is_special():
            return self._training(*inputs)
        if self._is_repeatable:
            return _Recomputed.apply(self, *inputs)
        before = random_state()
        outputs = _Recomputed.apply(self, *inputs)
        self._is_repeatable = all(map(torch.equal, before, random_state()))
        if self._is_repeatable:
            return outputs
        _warn("it draws random numbers")
        restore_random_state(before)
        self.trains = True
        return self._training(*inputs)


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, graph: _Evaluation, *inputs: Any) -> tuple[Any, ...]:
        ctx.graph, ctx.autocast = graph, {kind: autocast_dtype(kind) for kind in ("cuda", "cpu")}
        ctx.others = [None if isinstance(each, torch.Tensor) else each for each in inputs]
        ctx.save_for_backward(*[each if isinstance(each, torch.Tensor) else None for each in inputs])
        # Autograd would refuse a change in place to an output that is a view.
        outputs = tuple(each.detach() if isinstance(each, torch.Tensor) else each for each in graph.inference(*inputs))
        plain = (each for each, has_gradient in zip(outputs, graph.has_gradient) if not has_gradient)
        ctx.mark_non_differentiable(*(each for each in plain if isinstance(each, torch.Tensor)))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        ctx.graph.trains, is_differentiated, needed = True, torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            # A new alias stops the gradient here, even where one input was computed from another.
            inputs = [
                other if each is None else each.view_as(each) for each, other in zip(ctx.saved_tensors, ctx.others)
            ]
            for kind, dtype in ctx.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
            pairs = [pair for pair in zip(ctx.graph.original(*inputs), gradients) if pair[1] is not None]
        if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
            return (None,) * (1 + len(needed))
        outputs, wanted = [output for output, _ in pairs], list(itertools.compress(inputs, needed))
        given = [gradient for _, gradient in pairs]
        found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=is_differentiated, allow_unused=True))
        return None, *(next(found) if is_needed else None for is_needed in needed)
