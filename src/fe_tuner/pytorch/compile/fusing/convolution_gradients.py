"""A convolution's weight gradient, and its data gradient with an epilogue."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import fx

from ....errors import ArgumentError
from ...aten import convolution, gradient_builders
from ..nodes import aten, converted, emit, example_shape, filled, items, unconverted, uncopied, value
from ..norm_operators import NORM_BACKWARD
from ..session import Blueprint
from .convolution import peer_of, product_of
from .growth import Fusion, Growth
from .proposal import Context, Proposal
from .sums import with_a_bias_gradient

TARGETS = (aten.convolution_backward.default,)


def _blueprint(node: fx.Node, name: str) -> Blueprint:
    """That of one pass, with nothing fused."""
    dy, x, w, _, *geometry, _ = node.args
    op, settings = convolution(example_shape(w), value(dy).dtype, "nhwc", *geometry)
    op, settings = gradient_builders(op, settings, example_shape(x), example_shape(dy))[name]
    return Blueprint(op, settings, peer_of(x), "fused: nothing")


def weight_proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    (dy, x, *_), is_transposed = node.args, node.args[7]
    if result := items(node)[1]:
        factors = (dy, x) if is_transposed else (x, dy)
        yield Proposal(_blueprint(node, "wgrad"), list(map(uncopied, factors)), Fusion(result))


def data_proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    """Propose it with the pointwise work after it, as a forward pass of the opposite kind, and then bare."""
    if not (result := items(node)[0]):
        return
    (dy, _, w, *_), growth = node.args, Growth(value(result).dtype)
    with contextlib.suppress(ArgumentError):  # a transposed convolution cannot have every padding
        if wider := growth.with_a_scaled_copy(result):
            yield with_an_epilogue(node, wider, context)
        if (fusion := growth.fusions(result)[0]).words and fusion.must_be_stored:
            yield from with_a_bias_gradient(lambda: with_an_epilogue(node, fusion, context))
    yield Proposal(_blueprint(node, "dgrad"), [uncopied(dy), w], Fusion(result))


def with_an_epilogue(node: fx.Node, fusion: Fusion, context: Context) -> Proposal:
    """The data gradient, as a forward pass of the opposite kind."""
    dy, _, w, *_ = node.args
    return product_of(_as_a_forward_pass(_blueprint(node, "dgrad")), dy, w, None).proposal(fusion, context)


def _as_a_forward_pass(bare: Blueprint) -> Blueprint:
    settings = {name: given for name, given in bare.settings.items() if name != "x"}
    if bare.op == "conv":
        return bare._replace(settings=settings, words="")
    graph: Any = bare.graph(())
    shortest = Blueprint("conv_transpose", settings, bare.peer, "")
    sizes = zip(graph.image_shape[2:], shortest.graph(graph.response_shape).outputs[0].shape[2:])
    return shortest._replace(settings=settings | {"output_padding": [wanted - own for wanted, own in sizes]})


def take_out_bias_gradients(graph: fx.Graph) -> None:
    """As sums of their own, which Inductor can fuse, or as zeros where a norm takes the bias away again."""
    for node in graph.find_nodes(op="call_function", target=TARGETS[0]):
        if result := items(node)[2]:
            dy = node.args[0]
            with graph.inserting_before(node):
                if _sums_to_zero(unconverted(dy)):
                    gradient = converted(filled(dy, value(dy).shape[1], 0.0), value(result).dtype)
                else:
                    gradient = emit(aten.sum.dim_IntList, dy, [0, *range(2, value(dy).ndim)])
            result.replace_all_uses_with(gradient)
            graph.erase_node(result)


def _sums_to_zero(dy: fx.Node) -> bool:
    """Whether it comes straight from a norm that subtracts each channel's own mean."""
    norm = dy.args[0] if dy.target is operator.getitem and dy.args[1] == 0 else dy
    return norm.target is NORM_BACKWARD and norm.args[5] in (0, value(dy).shape[1])


def drop_unread_gradients(graph: fx.Graph) -> None:
    """Keep PyTorch from computing those that layers have taken over."""
    for node in graph.find_nodes(op="call_function", target=TARGETS[0]):
        wanted = [result is not None for result in items(node)]
        node.update_arg(len(node.args) - 1, wanted)
        node.meta["val"] = tuple(each if is_wanted else None for each, is_wanted in zip(value(node), wanted))
