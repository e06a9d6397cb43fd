"""Leaves the cast of autocast's gradients to float32 until they are copied out, so that an arena holds half as much."""

from typing import Any

import torch
from torch import fx

from ... import private
from ...aten import has_symbolic_sizes
from ...op import layers
from ..addresses import is_dense
from ..fusing.growth import is_stored
from ..nodes import CONVERT, is_layer, is_tensor, value

Casts = tuple[tuple[int, ...], ...]  # places among the outputs, in groups that are cast together

_GROUP = 2**25  # elements. A launch frees each group before it casts the next


def defer_casts(graph: fx.Graph) -> Casts:
    """Make the graph return those outputs as they are before their casts."""
    outputs, groups, count = graph.output_node().args[0], list[list[int]](), _GROUP
    casts = [(place, node) for place, node in enumerate(outputs) if _is_a_last_cast(node)]
    for place, node in casts:
        if (count := count + value(node).numel()) > _GROUP:
            groups.append([])
            count = value(node).numel()
        groups[-1].append(place)
    for node in {node: None for _, node in casts}:
        source = node.args[0]
        if _is_laid_out_otherwise(source):  # as a cast to the same dtype, `batch_results` rearranges it with others
            node.update_arg(1, value(source).dtype)
            node.meta["val"] = torch.empty_like(value(source))
        else:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    return tuple(map(tuple, groups))


def _is_a_last_cast(node: Any) -> bool:
    if not (is_tensor(node) and node.target is CONVERT and len(node.users) == 1) or has_symbolic_sizes([value(node)]):
        return False
    wide, narrow = value(node), value(node.args[0])
    widens = wide.dtype == torch.float32 and narrow.dtype in (torch.float16, torch.bfloat16)
    is_alike = narrow.stride() == wide.stride() and is_dense(narrow)
    return widens and is_alike and wide.ndim > 1 and wide.numel() > 0 and is_stored(node.args[0])


def _is_laid_out_otherwise(node: fx.Node) -> bool:
    """Whether it is a layer's result, whose buffer has other strides than the node."""
    layer = next(iter(node.all_input_nodes), None)
    if not (layer and is_layer(layer)):
        return False
    return not layers[layer.args[0]].graph.outputs[node.args[1]].has_strides(value(node).stride())


def cast_in_place(outputs: list[Any], casts: Casts) -> None:
    """Replace those outputs of a launch by float32 ones."""
    for places in casts:
        narrow = [outputs[place] for place in places]
        for place, each in zip(places, narrow):
            outputs[place] = torch.empty_like(each, dtype=torch.float32)
        private.replaying().copy_each([outputs[place] for place in places], narrow)
