"""Gives operands eager's order in memory, where the result of a kernel of PyTorch's depends on it."""

import torch
from torch import fx

from .. import private
from ..tensors import example_size
from .nodes import annotations, aten, is_tensor, value


def keep_eagers_order_for_random_numbers(graph: fx.Graph) -> None:
    """Under `fallback_random`, PyTorch's kernels assign them in memory order, which a layer may have changed."""
    for node in graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and node.args and is_tensor(node.args[0]):
            _order_first_operand(node, value(node.args[0]))


def keep_eagers_order_for_attentions_gradient(graph: fx.Graph) -> None:
    """PyTorch 2.11 reuses cuDNN's backward plan whatever the gradient's strides, so all calls must agree on them."""
    for node in graph.find_nodes(op="call_function", target=aten._scaled_dot_product_cudnn_attention_backward.default):
        gradient, result = value(node.args[0]), value(node.args[4])
        with result.fake_mode:
            _order_first_operand(node, torch.empty_like(gradient if example_size(gradient.stride(-1)) == 1 else result))


def _order_first_operand(node: fx.Node, like: torch.Tensor) -> None:
    shape, strides = ([*map(example_size, sizes)] for sizes in (like.shape, like.stride()))
    if None not in shape + strides:
        # The operator takes no strides with gaps or repeats, as a slice or an expanded tensor has.
        dense = list(torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride())
        with node.graph.inserting_before(node):
            ordered = node.graph.call_function(private.compiler().force_stride_order, (node.args[0], dense))
        ordered.meta |= {"val": like, "custom": annotations(node)}
        node.update_arg(0, ordered)
