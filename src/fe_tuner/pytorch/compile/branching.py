"""Takes the weight gradients off a backward pass's critical path: nothing there waits for them."""

import itertools

from torch import fx

from ..lowering import BEGIN, END
from ..op import layers
from .nodes import emit, has_streams, is_layer, readers_before


def run_weight_gradients_aside(graph: fx.Graph) -> bool:
    """Let each run until the next one begins. Returns whether any does."""
    gradients = [node for node in graph.nodes if is_layer(node) and layers[node.args[0]].graph.op == "conv_wgrad"]
    return not has_streams(graph) and sum(itertools.starmap(_end_before, itertools.pairwise(gradients))) > 0


def _end_before(layer: fx.Node, following: fx.Node) -> bool:
    readers = readers_before([layer], following)
    if any(map(is_layer, readers)) or not readers.isdisjoint(following.all_input_nodes):
        return False  # the filter is itself a layer's result
    with layer.graph.inserting_before(layer):
        begun = emit(BEGIN, *layer.args[:2])
    layer.target, layer.args = END, (*layer.args, begun)
    for node in (layer, *sorted(readers)):
        following.prepend(node)
    return True
