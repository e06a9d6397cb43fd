"""Rewrites the forward and the backward pass together, in AOTAutograd's joint graph, before it is cut in two."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from .. import private
from . import pooling
from .fusing import convolution, convolution_gradients, layer_norm, linear, norm, norm_gradient, norm_sums
from .fusing.proposal import Context
from .nodes import aten, is_layer
from .rewrite import Kind, keep_the_layout, rewrite
from .session import Session
from .weights import Weights

_DATA_GRADIENTS = Kind(convolution_gradients.TARGETS, convolution_gradients.data_proposals)
_WEIGHT_GRADIENTS = Kind(convolution_gradients.TARGETS, convolution_gradients.weight_proposals)
# The backward pass goes first. What it computes again then has no reader there, and so the forward pass can fuse it.
_KINDS = (
    Kind(norm_gradient.TARGETS, norm_sums.backward_proposals),
    Kind(norm_gradient.TARGETS, norm_gradient.proposals),
    Kind(layer_norm.GRADIENTS, layer_norm.gradient_proposals),
    _WEIGHT_GRADIENTS,
    _DATA_GRADIENTS,
    Kind(norm.TARGETS, norm_sums.forward_proposals),
    Kind(norm.TARGETS, norm.proposals),
    Kind(convolution.TARGETS, convolution.proposals),
    Kind(linear.TARGETS, linear.proposals),
    Kind(layer_norm.TARGETS, layer_norm.proposals),
)


def rewrite_both_passes(graph: fx.Graph, session: Session) -> bool:
    """Rewrite the graph in place. Returns whether it now has a layer of ours."""
    has_convolutions = any(node.target in convolution.TARGETS for node in graph.nodes)
    context = Context(Weights(graph, []), constant_weights=False, channels_last=has_convolutions, trains=True)
    convolution_gradients.take_out_bias_gradients(graph)
    _take_signs_from_results(graph)
    pooling.restate_gradients(graph)
    rewrite(graph, session, context, _KINDS, [])
    if has_layers := any(map(is_layer, graph.nodes)):
        keep_the_layout(graph, session, context, (_WEIGHT_GRADIENTS, _DATA_GRADIENTS))
    convolution_gradients.drop_unread_gradients(graph)
    return has_layers


def _take_signs_from_results(graph: fx.Graph) -> None:
    """Make a leaky ReLU's gradient read its result, which the next layer saves anyway, in the place of its input."""
    for node in graph.find_nodes(op="call_function", target=aten.leaky_relu_backward.default):
        gradient, x, slope, is_result = node.args
        results = (user for user in x.users if user.target is aten.leaky_relu.default and user < node)
        result = next((each for each in results if (*each.args, 0.01)[1] == slope), None)
        if result and not is_result and isinstance(slope, float) and slope > 0:
            node.args = gradient, result, slope, True


class Partitioner(private.partitioner()):  # type: ignore[misc]
    """Calls `before` on the joint graph, and then cuts that as Inductor would, or with the user's `own` function."""

    def __init__(self, before: Callable[[fx.GraphModule], None], own: Any) -> None:
        self._before, self._own = before, own

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        self._before(module)
        return (self._own or private.compiler().partition)(module, inputs, **settings)

    def __deepcopy__(self, memo: Any) -> "Partitioner":
        """Inductor copies its settings, of which this is one."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor pickles its settings too, for its cache's key."""
        return str, (self.uuid(),)

    def uuid(self) -> str:
        """Inductor's cache sees the graphs that result, so they need no other key."""
        return "fe_tuner"
