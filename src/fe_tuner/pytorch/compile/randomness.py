"""Keeps eager's random numbers under `fallback_random`, where PyTorch's kernels assign them in memory order."""

import torch
from torch import fx

from .. import private
from ..tensors import example_size
from .nodes import annotations, is_tensor, value


def keep_eagers_order_for_random_numbers(graph: fx.Graph) -> None:
    """Give each random operator its input in eager's layout, even if a layer has made it channels last."""
    for node in graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and node.args and is_tensor(given := node.args[0]):
            shape, strides = ([*map(example_size, sizes)] for sizes in (value(given).shape, value(given).stride()))
            if None not in shape + strides:
                # The operator takes no strides with gaps or repeats, as a slice or an expanded tensor has.
                dense = list(torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride())
                with graph.inserting_before(node):
                    ordered = graph.call_function(private.compiler().force_stride_order, (given, dense))
                ordered.meta |= {"val": value(given), "custom": annotations(node)}
                node.update_arg(0, ordered)
