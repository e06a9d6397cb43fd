"""A convolution or a transposed one, with the padding or upsampling before it and the epilogue after it."""

import functools
from collections.abc import Iterator

from torch import fx

from ....errors import ArgumentError
from ...aten import convolution
from ...peers import Peer
from ..nodes import argument, aten, emit, example_shape, is_beside, uncopied, value
from ..session import Fused
from . import upsampling
from .chain import MULTIPLY, Chain, longest_chain
from .folding import Product
from .proposal import Context, Proposal

TARGETS = (aten.convolution.default,)


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    """Propose the convolution fully fused, then without its upsampling, and then with no epilogue."""
    x, w, bias, *geometry = node.args
    rank = value(w).ndim - 2
    if node.all_input_nodes != list(dict.fromkeys(filter(None, (x, w, bias)))) or example_shape(w) != value(w).shape:
        raise ArgumentError("its filter or its geometry varies from call to call")
    op, settings = convolution(example_shape(w), value(node).dtype, "nhwc", *geometry)
    # Inductor moves only 2-D convolutions to channels last.
    peer = Peer(compiled=True, layout="nhwc" if rank == 2 or value(x).stride(1) == 1 else "nchw")
    fused, transposed = Fused(op, settings, peer, ""), op == "conv_transpose"
    if not transposed and is_beside(x, node):
        fused, x = _with_padding(fused, x)

    order, scaled = [0, *range(2, rank + 2), 1], functools.partial(_scaled, settings["groups"] if transposed else None)
    chain = longest_chain(node, value(node).dtype, context.weights)
    if found := is_beside(x, node) and upsampling.as_transposed(fused, x):
        up, before, arranged = found
        yield Product(up, (before, w, bias), scaled, order, arranged).proposal(chain, context)
    product = Product(fused, (x, w, bias), scaled, order)
    yield product.proposal(chain, context)
    if chain.words:
        yield product.proposal(Chain(node, 1), context)


def _with_padding(fused: Fused, x: fx.Node) -> tuple[Fused, fx.Node]:
    """Merge a padding with zeros before the convolution into its settings. Returns those and the new input."""
    pad, pairs = uncopied(x), fused.settings["padding"]
    if pad.target is not aten.constant_pad_nd.default or argument(pad, 2, "value", 0) != 0:
        return fused, x
    sizes = [*pad.args[1], *[0] * (2 * len(pairs) - len(pad.args[1]))]
    if any(sizes[2 * len(pairs) :]) or not all(isinstance(size, int) and size >= 0 for size in sizes):
        return fused, x
    added = [sizes[2 * place : 2 * place + 2] for place in reversed(range(len(pairs)))]
    padding = [(before + more[0], after + more[1]) for (before, after), more in zip(pairs, added)]
    return fused._replace(settings=fused.settings | {"padding": padding}, words="padding"), pad.args[0]


def _scaled(transposed_groups: int | None, filter: fx.Node, scale: fx.Node) -> fx.Node:
    shape = list(value(filter).shape)
    taps = [1] * len(shape[2:])
    if transposed_groups is None:
        return emit(MULTIPLY, filter, emit(aten.reshape.default, scale, [-1, 1, *taps]))
    grouped = emit(aten.reshape.default, filter, [transposed_groups, -1, *shape[1:]])
    product = emit(MULTIPLY, grouped, emit(aten.reshape.default, scale, [transposed_groups, 1, -1, *taps]))
    return emit(aten.reshape.default, product, shape)
