"""PyTorch's own way to run a graph that came from one of its calls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .calls import FUNCTIONS


def convolution(graph: Any, first: torch.Tensor, second: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """Run any pass of a convolution with PyTorch. It can be differentiated."""
    padding, excess = [before for before, _ in graph.padding], [after - before for before, after in graph.padding]
    geometry = (graph.stride, padding, graph.dilation, graph.op == "conv_transpose", graph.output_padding, graph.groups)
    if any(excess) and graph.op != "conv_dgrad":  # as padding="same" has with an even filter
        first = functional.pad(first, [side for after in reversed(excess) for side in (0, after)])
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


def prepared_call(graph: Any, inputs: list[torch.Tensor]) -> Callable[[], object]:
    if not graph.op.startswith("sdpa"):
        return functools.partial(convolution, graph, *inputs)
    named = {wanted.name: tensor for wanted, tensor in zip(graph.inputs, inputs)}
    # PyTorch keeps the statistics only when there will be a backward pass.
    leaves = {name: named[name].detach().requires_grad_() for name in "qkv" if graph.stats or graph.backward}
    named |= leaves | ({"bias": named["bias"].detach().requires_grad_()} if graph.bias_grad else {})
    forward = functools.partial(
        FUNCTIONS["scaled_dot_product_attention"].original,
        *(named[name] for name in ("q", "k", "v", "mask", "bias") if name in named),
        is_causal=bool(graph.causal),
        scale=graph.scale,
        enable_gqa=graph.q[1] != graph.k[1],
    )
    if not graph.backward:
        return forward
    wanted = [named[gradient.name[1:]] for gradient in graph.outputs]
    return functools.partial(torch.autograd.grad, forward(), wanted, named["do"], retain_graph=True)
