"""Recognizes the activations that an epilogue can have."""

from typing import Any

from torch import fx

from ..nodes import argument, aten, emit, is_beside, value

_PLAIN = {
    getattr(aten, name).default: name
    for name in ("relu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "mish")
}
# Inductor's table would take these apart before a pattern could see them.
KEPT_WHOLE = (
    *_PLAIN,
    *(operator.default for operator in (aten.gelu, aten.leaky_relu, aten.hardtanh, aten.elu, aten.native_group_norm)),
)


def activation_of(node: fx.Node) -> dict[str, Any] | None:
    """A builder's arguments for the node, if it is such an activation."""
    if node.target in _PLAIN:
        return {"activation": _PLAIN[node.target]}
    if node.target is aten.gelu.default:
        return {"activation": "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"}
    if node.target is aten.hardtanh.default and node.args[1:] == (0, 6):
        return {"activation": "relu6"}
    if node.target is aten.elu.default and set(node.args[1:]) <= {1}:
        return {"activation": "elu"}
    if node.target is aten.leaky_relu.default:
        slope = argument(node, 1, "negative_slope", 0.01)
        if isinstance(slope, int | float) and 0 <= slope <= 1:
            return {"activation": "leaky_relu", "negative_slope": slope}
    return None


def merge_handwritten(graph: fx.Graph) -> None:
    """Turn `x * sigmoid(x)` and `x * hardsigmoid(x)` into one operator each."""
    whole = {aten.sigmoid.default: aten.silu.default, aten.hardsigmoid.default: aten.hardswish.default}
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        for x, gate in (node.args, node.args[::-1]):
            is_gate = isinstance(gate, fx.Node) and gate.target in whole and gate.args[0] is x and len(gate.users) == 1
            if is_gate and value(x).is_floating_point() and is_beside(gate, node):
                with graph.inserting_before(node):
                    node.replace_all_uses_with(emit(whole[gate.target], x))
                graph.erase_node(node)
                graph.erase_node(gate)
