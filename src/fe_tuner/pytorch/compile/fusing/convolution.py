"""A convolution or a transposed one, with the padding or upsampling before it and the epilogue after it."""

import functools
import math
from collections.abc import Callable, Iterator

from torch import fx

from ....errors import ArgumentError
from ...aten import convolution
from ...peers import Peer
from ..nodes import argument, aten, emit, example_shape, is_beside, uncopied, value
from ..session import Blueprint
from . import upsampling
from .folding import Product
from .frames import framed
from .growth import MULTIPLY, Fusion, Growth
from .pointwise import ACTIVATION_OPERATORS
from .proposal import Context, Proposal

TARGETS = (aten.convolution.default,)


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    """Propose it fully fused, then with no second output, frame or upsampling, and with ever less after it."""
    x, w, bias, *geometry = node.args
    if node.all_input_nodes != list(dict.fromkeys(filter(None, (x, w, bias)))) or example_shape(w) != value(w).shape:
        raise ArgumentError("its filter or its geometry varies from call to call")
    blueprint = Blueprint(*convolution(example_shape(w), value(node).dtype, "nhwc", *geometry), peer_of(x), "")
    # In training, the weight gradient needs the padded input anyway.
    if blueprint.op == "conv" and is_beside(x, node) and not context.trains:
        blueprint, x = _with_padding(blueprint, x)

    growth = Growth(value(node).dtype, None if context.trains else context.weights)
    fusions = growth.fusions(node)
    product, ways = product_of(blueprint, x, w, bias), []
    if found := is_beside(x, node) and upsampling.as_transposed(blueprint, x):
        up, before, arranged = found
        ways.append((product_of(up, before, w, bias, arranged), fusions[0]))
    if context.trains and (wider := growth.with_a_scaled_copy(node) or growth.with_an_activation(node)):
        ways.append((product, wider))
    ways += [(product, fusion) for fusion in ([*fusions, Fusion(node)] if fusions[-1].words else fusions)]
    if not context.trains:
        if wider := growth.with_a_function_of_weights(node, _is_stored_for_a_convolution):
            yield framed(ways[0][0].proposal(wider, context), context)
        first = ways[0][0].proposal(ways[0][1], context)
        yield (in_a_frame := framed(first, context))
        if in_a_frame is first:  # it has been tried as it is
            del ways[0]
    for own, fusion in ways:
        yield own.proposal(fusion, context)


def is_ungrouped(node: fx.Node) -> bool:
    """Whether it is a convolution that is neither grouped nor transposed."""
    return node.target in TARGETS and not node.args[6] and node.args[8] == 1


def _is_stored_for_a_convolution(x: fx.Node) -> bool:
    """Whether one reads it as its input, and cannot compute it as a prologue."""
    first, *others = x.users
    if not others and is_ungrouped(first) and math.prod(value(first.args[1]).shape[2:]) == 1:
        return False
    inputs = (x, *(user for user in x.users if user.target in (aten.clone.default, aten.constant_pad_nd.default)))
    return any(user.target in TARGETS and user.args[0] is each for each in inputs for user in each.users)


def merge_repeated_activations(graph: fx.Graph) -> None:
    """Where convolutions read the same activation of one tensor, as parallel blocks do, they then share one node."""
    found: dict[object, fx.Node] = {}
    for node in [node for node in graph.nodes if node.target in ACTIVATION_OPERATORS]:
        if all(user.target in TARGETS for user in node.users):
            first = found.setdefault((node.target, node.args, *node.kwargs.items()), node)
            if first is not node and is_beside(first, node):
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def peer_of(x: fx.Node) -> Peer:
    """That of a convolution of x. Inductor moves only those in 2-D to channels last."""
    return Peer(compiled=True, layout="nhwc" if value(x).ndim == 4 or value(x).stride(1) == 1 else "nchw")


def product_of(
    blueprint: Blueprint,
    x: fx.Node,
    w: fx.Node,
    bias: fx.Node | None,
    arranged: Callable[[fx.Node], fx.Node] | None = None,
) -> Product:
    is_transposed = blueprint.op == "conv_transpose" and not arranged
    scaled = functools.partial(_scaled, blueprint.settings["groups"] if is_transposed else None)
    return Product(blueprint, (x, w, bias), scaled, [0, *range(2, value(w).ndim), 1], arranged)


def _with_padding(blueprint: Blueprint, x: fx.Node) -> tuple[Blueprint, fx.Node]:
    """Merge a padding with zeros before the convolution into its settings. Returns those and the new input."""
    pad, pairs = uncopied(x), blueprint.settings["padding"]
    if pad.target is not aten.constant_pad_nd.default or argument(pad, 2, "value", 0) != 0:
        return blueprint, x
    sizes = [*pad.args[1], *[0] * (2 * len(pairs) - len(pad.args[1]))]
    if any(sizes[2 * len(pairs) :]) or not all(isinstance(size, int) and size >= 0 for size in sizes):
        return blueprint, x
    added = [sizes[2 * place : 2 * place + 2] for place in reversed(range(len(pairs)))]
    padding = [(before + more[0], after + more[1]) for (before, after), more in zip(pairs, added)]
    return blueprint._replace(settings=blueprint.settings | {"padding": padding}, words="padding"), pad.args[0]


def _scaled(transposed_groups: int | None, filter: fx.Node, scale: fx.Node) -> fx.Node:
    shape = list(value(filter).shape)
    taps = [1] * len(shape[2:])
    if transposed_groups is None:
        return emit(MULTIPLY, filter, emit(aten.reshape.default, scale, [-1, 1, *taps]))
    grouped = emit(aten.reshape.default, filter, [transposed_groups, -1, *shape[1:]])
    product = emit(MULTIPLY, grouped, emit(aten.reshape.default, scale, [transposed_groups, 1, -1, *taps]))
    return emit(aten.reshape.default, product, shape)
