"""PyTorch's own way to run each graph: the fallback for a plan, and what a plan is timed against."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

from ..fusion.epilogue import CORE, Epilogue
from ..fusion.evaluation import evaluate
from ..fusion.functions import FUNCTIONS as POINTWISE
from ..fusion.functions import OPERATORS
from ..ops.layer_norm.graph import LayerNorm, LayerNormBackward
from ..ops.norm.graph import Norm
from ..ops.norm_backward.graph import NormBackward
from ..ops.summed.graph import Summed
from ..ops.tensor import Tensor, packed
from . import norms, private
from .aten import ATTENTION, Call
from .tensors import apart, order_of


def convolution(graph: Any, first: torch.Tensor, second: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """Run any pass of a convolution with PyTorch. It can be differentiated."""
    if graph.op == "conv_transpose" and any(before != after for before, after in graph.padding):
        whole = torch.convolution(
            first, second, bias, graph.stride, [0], graph.dilation, True, graph.output_padding, graph.groups
        )
        return functional.pad(whole, [-side for pair in reversed(graph.padding) for side in pair])
    padding, excess = list(map(min, graph.padding)), [after - min(before, after) for before, after in graph.padding]
    geometry = (graph.stride, padding, graph.dilation, graph.op == "conv_transpose", graph.output_padding, graph.groups)
    if graph.op != "conv_dgrad" and any(before != after for before, after in graph.padding):
        first = functional.pad(first, [side - min(pair) for pair in reversed(graph.padding) for side in pair])
    if graph.op in ("conv", "conv_transpose"):
        return torch.convolution(first, second, bias, *geometry)
    backward, [result] = torch.ops.aten.convolution_backward.default, graph.outputs
    if graph.op == "conv_wgrad":  # of the tensor whose gradient is wanted, only the shape and the layout are read
        like = first.new_empty_strided(result.shape, result.strides)
        return backward(second, first, like, None, *geometry, (False, True, False))[1]
    like = first.new_empty_strided(result.shape, result.strides)
    if any(excess):
        like = like.new_empty([size + after for size, after in zip(result.shape, (0, 0, *excess))])
    dx = backward(first, like, second, None, *geometry, (True, False, False))[0]
    return dx[tuple(map(slice, result.shape))] if any(excess) else dx


def product(graph: Any, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return first @ second if graph.op == "matmul" else convolution(graph, first, second)


def can_run(graph: Any) -> bool:
    """Whether PyTorch can compute all of the graph's outputs. It does not return attention's statistics."""
    return not (graph.op == "sdpa" and graph.stats)


def layer(graph: Any, *inputs: torch.Tensor) -> Any:
    """Run any graph, and return its output or a tuple of several. Forward products and norms may have any size."""
    if graph.plain is not graph:
        return (_with_sums if isinstance(graph, Summed) else _with_a_frame)(graph, *inputs)
    if graph.op.startswith("sdpa"):
        with torch.set_grad_enabled(graph.backward):
            return prepared_call(graph, [tensor.detach() for tensor in inputs])()
    if isinstance(graph, NormBackward):
        return _norm_backward(graph, *inputs)
    if isinstance(graph, LayerNormBackward):
        return _layer_norm_backward(graph, *inputs)
    if graph.op.startswith("conv") and graph.epilogue.arguments.keys() <= {"bias"}:
        return convolution(graph, *inputs)
    return _with_epilogue(graph, *inputs)


def _with_epilogue(graph: Any, *inputs: torch.Tensor) -> Any:
    """Run a fused product or a norm, rounding once after the product and once at the end."""
    core, operands = inputs[: len(graph.core_inputs)], inputs[len(graph.core_inputs) :]
    if isinstance(graph, Norm):
        x, *others = (tensor.float() for tensor in core)
        given, (weight, bias) = others[: 2 * graph.given_stats], others[-2:] if graph.affine else (None, None)
        if graph.stats or given:
            y, *statistics = norms.normalized(x, weight, bias, graph.groups or 0, graph.eps, *given)
            statistics *= graph.stats
        else:
            y, statistics = torch.group_norm(x, graph.groups, weight, bias, graph.eps), []
    elif isinstance(graph, LayerNorm):
        y, statistics = norms.normalized_rows(core[0], core[1:], graph.rms, graph.eps), []
    else:
        y, statistics = product(graph, *core).float(), []
    outputs = _evaluated(graph.epilogue, y, operands, graph.channel_axis)
    first, *others = (output.to(inputs[0].dtype, copy=place > 0) for place, output in enumerate(outputs))
    return (first, *others, *statistics) if others or statistics else first


def _norm_backward(graph: NormBackward, *inputs: torch.Tensor) -> Any:
    named, groups = dict(zip(graph.inputs, inputs, strict=True)), graph.groups or 0
    (_, x, mean, rstd), (weight, bias) = inputs[:4], inputs[4:6] if graph.affine else (None, None)
    y = norms.affine(norms.standardized(x, mean, rstd, groups), weight, bias)
    [gradient] = _evaluated(graph.gradient, y, [named[tensor] for tensor in graph.operands], 1)
    given = [named[tensor] for tensor in graph.sums * graph.given_sums]
    dx, *sums = norms.gradients(gradient, x, mean, rstd, weight, groups, *given)
    dx = (dx + inputs[-1] if graph.residual else dx).to(inputs[0].dtype)
    others = sums[: len(graph.weight_gradients)] + [gradient.to(dx.dtype, copy=True)] * graph.keep_gradient
    others += [dx.float().transpose(0, 1).flatten(1).sum(1) for _ in graph.dx_sums]
    return (dx, *others) if others else dx


def _layer_norm_backward(graph: LayerNormBackward, dy: torch.Tensor, x: torch.Tensor, weight: Any = None) -> Any:
    dx, *sums = norms.gradients_of_rows(dy, x, weight, graph.rms, graph.eps)
    others = sums[: len(graph.weights)] + [dx.flatten(0, -2).sum(0)] * graph.dx_sum
    return (dx.to(x.dtype), *others) if others else dx.to(x.dtype)


def _with_a_frame(graph: Any, *inputs: torch.Tensor) -> Any:
    """Run a graph's prologue, and then its plain graph. PyTorch reads slices as they are."""
    named, plain = {wanted.name: tensor for wanted, tensor in zip(graph.inputs, inputs, strict=True)}, graph.plain
    operands = [named[wanted.name] for wanted in graph.prologue_operands]
    [x] = _evaluated(graph.prologue, inputs[0].float(), operands, plain.channel_axis)
    return layer(plain, x.to(inputs[0].dtype), *(named[wanted.name] for wanted in plain.inputs[1:]))


def _with_sums(graph: Summed, *inputs: torch.Tensor) -> Any:
    named, inner = dict(zip(graph.inputs, inputs, strict=True)), graph.inner
    results = layer(inner, *(named[wanted] for wanted in inner.inputs))
    y, *others = results if isinstance(results, tuple) else [results]
    if graph.eps:
        return y, *others, *norms.statistics(y, 0, graph.eps)
    terms = _evaluated(graph.sums, y.float(), inputs[2:], inner.channel_axis)
    return y, *others, *(term.movedim(inner.channel_axis, 0).flatten(1).sum(1) for term in terms)


def _evaluated(expression: Epilogue, core: torch.Tensor, operands: Sequence[torch.Tensor], channel_axis: int) -> Any:
    values, axis = {CORE: core}, channel_axis % core.ndim
    between, after = [None] * (axis - 1), [None] * (core.ndim - 1 - axis)
    places = {"element": (...,), "sample": (slice(None), *between, slice(None), *after)}
    for operand, tensor in zip(expression.operands, operands, strict=True):
        values[operand.name] = tensor.float()[places.get(operand.kind, (..., *after))]
    return evaluate(expression.outputs, values, functools.partial(_pointwise, core))


def _pointwise(like: torch.Tensor, function: str, arguments: list[Any]) -> torch.Tensor | None:
    row = POINTWISE[function]
    given = dict(zip(row.parameters, arguments))
    if function == "where":
        return torch.where(like.new_zeros(()) + given["x"] <= 0, given["b"], given["a"])
    if not row.aten or isinstance(given.get("slope"), torch.Tensor):
        return None
    for place, (name, value) in enumerate(given.items()):
        if isinstance(value, float) and name != "slope" and not (place and function in OPERATORS):
            given[name] = like.new_full((), value)
    return getattr(torch.ops.aten, row.aten)(*given.values(), **row.aten_settings)


def prepared_call(graph: Any, inputs: list[torch.Tensor]) -> Callable[[], Any]:
    """PyTorch's call for an unfused graph. For attention's backward pass, the forward pass is run here, beforehand."""
    if graph.op == "matmul":
        return functools.partial(product, graph, *inputs)
    if not graph.op.startswith("sdpa"):
        return functools.partial(convolution, graph, *inputs)
    named = {wanted.name: tensor for wanted, tensor in zip(graph.inputs, inputs)}
    # PyTorch keeps the statistics only when there will be a backward pass.
    leaves = {name: named[name].detach().requires_grad_() for name in "qkv" if graph.stats or graph.backward}
    named |= leaves | ({"bias": named["bias"].detach().requires_grad_()} if graph.bias_grad else {})
    forward = functools.partial(
        ATTENTION.original,
        *(named[name] for name in ("q", "k", "v", "mask", "bias") if name in named),
        **_attention_settings(graph),
    )
    if not graph.backward:
        return forward
    wanted = [named[gradient.name[1:]] for gradient in graph.outputs]
    return functools.partial(torch.autograd.grad, forward(), wanted, named["do"], retain_graph=True)


def _attention_settings(graph: Any) -> dict[str, Any]:
    is_grouped = not graph.q[1] == graph.k[1] == graph.v[1]
    return {"is_causal": bool(graph.causal), "scale": graph.scale, "enable_gqa": is_grouped}


def result_of(call: Call) -> Tensor:
    """The call's result with the strides that PyTorch gives it, on which a model's `view` may count."""
    graph = call.graphs["forward"]
    own = graph.outputs[0]
    if graph.op != "sdpa" or not private.attention():
        return own
    return packed(own.name, own.shape, own.dtype, _attention_order(graph, call.added_dimensions, call.device))


@functools.lru_cache(4096)  # so that nothing is allocated during a capture, whose calls have run before
def _attention_order(graph: Any, added_dimensions: int, device: torch.device) -> Sequence[int]:
    """The dimensions of PyTorch's result, from the outermost in memory. Each of its kernels has its own habit."""

    def find() -> Sequence[int]:
        operands = []
        for wanted in graph.inputs:
            row = torch.empty(wanted.shape[-1], dtype=getattr(torch, wanted.dtype), device=device)
            row.requires_grad_(graph.stats and wanted.name in ("q", "k", "v"))
            operands.append(row.expand(wanted.shape[added_dimensions:]))
        kernel = SDPBackend(private.attention().choice(*operands, **_attention_settings(graph)))
        habits = {SDPBackend.MATH: (0, 1, 2, 3), SDPBackend.EFFICIENT_ATTENTION: (0, 2, 1, 3)}
        return habits.get(kernel) or order_of(graph.inputs[0].strides)

    return apart(find)
