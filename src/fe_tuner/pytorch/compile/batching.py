"""With live weights, computes all layers' small folded operands in one kernel instead of one each."""

from torch import fx

from .nodes import annotations, aten, emit, is_layer, item, value
from .weights import Weights

_LARGEST = 2**22  # elements. A larger operand gains nothing, and would be kept in memory for longer
_FEWEST = 4


def batch_preparations(graph: fx.Graph, weights: Weights) -> None:
    """Pass those operands through one `foreach` operator, which Inductor compiles into one kernel."""
    layers = list(filter(is_layer, graph.nodes))
    operands = dict.fromkeys(operand for layer in layers for operand in layer.args[1][1:])
    small = [
        node for node in operands if weights.decide(node) and _is_computed(node) and value(node).numel() <= _LARGEST
    ]
    if len(small) < _FEWEST or len({value(node).device for node in small}) > 1:
        return
    if any("stream" in annotations(node) for node in graph.nodes):  # a layer's stream would not wait for that kernel
        return
    first = next(node for node in graph.nodes if node.op != "placeholder" and not weights.decide(node))
    for node in [node for node in graph.nodes if node.op != "placeholder" and weights.decide(node)]:
        first.prepend(node)
    with graph.inserting_before(first):
        batch = emit(aten._foreach_mul.Scalar, small, 1)
        prepared = {node: item(batch, place) for place, node in enumerate(small)}
    for layer in layers:
        layer.update_arg(1, [prepared.get(operand, operand) for operand in layer.args[1]])


def _is_computed(node: fx.Node) -> bool:
    if getattr(node.target, "is_view", False):
        return _is_computed(node.args[0])
    return node.op != "placeholder"
