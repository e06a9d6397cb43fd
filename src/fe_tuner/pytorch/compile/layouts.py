"""Keeps training's buffers in the layers' layout, while the nodes of its graphs keep eager's strides.

Left alone, Inductor would copy each saved tensor to its node's strides, and copy an operand anew for each layer.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ...ops.tensor import Tensor
from .. import private
from ..aten import has_symbolic_sizes
from ..lowering import RESTRIDE
from ..op import layers
from ..tensors import with_strides
from .constants import Boxed
from .nodes import aten, emit, is_layer, is_tensor, is_view, value

Moved = dict[int, tuple[int, ...]]  # strides, by an input's place


def store_as_layers_do(graph: fx.Graph, returned: int | None) -> None:
    """Store a tensor once for all its layers, and for the backward pass. The outputs from `returned` on are saved."""
    output = graph.output_node()
    results = list(output.args[0])
    saved = set() if returned is None else {*results[returned:]} - {*results[:returned]}
    by_shape, stored = {own.shape: own for own in _layers_tensors(graph) if len(own.shape) > 2}, {}
    for node in [node for node in graph.nodes if is_tensor(node) and not has_symbolic_sizes([value(node)])]:
        wanted, readers = by_shape.get(tuple(value(node).shape)), list(filter(is_layer, node.users))
        # A saved input or view costs nothing as it is, unless a layer needs a copy of it anyway.
        is_saved = node in saved and node.op != "placeholder" and (readers or not is_view(node))
        if wanted and (is_saved or len(readers) > 1) and _can_move(node, wanted):
            with graph.inserting_before(_next_call(node)):
                moved = emit(RESTRIDE, node, list(wanted.strides), True)
            for layer in readers:
                layer.replace_input_with(node, moved)
            stored[node] = moved if is_saved else node
    output.update_arg(0, tuple(stored.get(each, each) for each in results))


def moved_inputs(graph: fx.Graph, inputs: Sequence[Any]) -> Moved:
    """The saved tensors that a backward pass gets in another layout than the traced one."""
    return {
        place: given.stride()
        for place, (node, given) in enumerate(zip(graph.find_nodes(op="placeholder"), inputs))
        if is_tensor(node) and not has_symbolic_sizes([given, value(node)]) and given.stride() != value(node).stride()
    }


def restore_traced_strides(graph: fx.Graph, moved: Moved) -> None:
    """Let the readers of those inputs see the strides that they were traced with."""
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        if place in moved:
            for reader in [reader for reader in node.users if reader.op != "output"]:
                with graph.inserting_before(reader):
                    traced = emit(RESTRIDE, node, list(value(node).stride()), _may_assume_strides(reader))
                reader.replace_input_with(node, traced)


def expecting(moved: Moved, code: Boxed) -> Boxed:
    """The code, for saved tensors that a hook may have made contiguous, as `save_on_cpu` does."""

    def run(inputs: list[Any]) -> Any:
        for place, strides in moved.items():
            inputs[place] = with_strides(inputs[place], strides)
        return code(inputs)

    return run


def _may_assume_strides(reader: fx.Node) -> bool:
    """A kernel that Inductor only calls may count on the layout that its forward pass had. Max pooling's does not."""
    is_called = private.schema_of(reader.target) is not None and not private.is_lowered(reader.target)
    return is_called and reader.target is not aten.max_pool3d_with_indices_backward.default


def _layers_tensors(graph: fx.Graph) -> Iterator[Tensor]:
    for layer in filter(is_layer, graph.nodes):
        own = layers[layer.args[0]].graph
        yield from own.inputs + own.outputs


def _can_move(node: fx.Node, wanted: Tensor) -> bool:
    """`as_strided` may read outside a tensor, and one that repeats its elements has no room for other strides."""
    tensor: torch.Tensor = value(node)
    has_room = tensor.untyped_storage().nbytes() >= tensor.nbytes
    reads_outside = any(user.target is aten.as_strided.default for user in node.users)
    return has_room and not reads_outside and not wanted.has_strides(tensor.stride())


def _next_call(node: fx.Node) -> fx.Node:
    while (node := node.next).op == "placeholder":
        pass
    return node
