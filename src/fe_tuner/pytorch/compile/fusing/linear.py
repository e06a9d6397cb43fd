"""A linear layer, where its epilogue would otherwise cost a pass over its result."""

from collections.abc import Iterator

import torch
from torch import fx

from ....errors import ArgumentError
from ...peers import Peer
from ..nodes import CONVERT, MOVE, VIEWS, always_equal, aten, emit, example_shape, value
from ..session import Blueprint
from .folding import Product
from .growth import MULTIPLY, Growth
from .proposal import Context, Proposal
from .sums import with_a_bias_gradient

TARGETS = (aten.addmm.default, aten.mm.default)
_FEWEST_ROWS_TO_TRANSPOSE = 16  # of the input, for each row of the weight


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    bias, a, b = (None, *node.args)[-3:]
    dtype = value(node).dtype
    if node.kwargs or (bias and value(bias).shape != value(b).shape[1:]) or not _has_a_weight(a, b, context):
        raise ArgumentError("it is no linear layer of the model's own weights")
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        raise ArgumentError("an exact float32 product is left to cuBLAS")
    a, result = _without_padded_rows(a, node)
    growth = Growth(dtype, None if context.trains else context.weights, (*VIEWS, aten.permute.default))
    fusion = (context.trains and growth.with_an_activation(result)) or growth.fusions(result)[0]
    if not (fusion.words and fusion.must_be_stored):
        raise ArgumentError("what follows it costs Inductor no pass of its own")
    # Our own kernels need "nt". A live weight is then transposed in every call, which a backward pass may afford.
    is_tall = context.trains and len(value(a)) >= _FEWEST_ROWS_TO_TRANSPOSE * len(value(b))
    layout = "nt" if context.constant_weights or value(b).stride(0) == 1 or is_tall else "nn"
    blueprint = Blueprint("matmul", {"b": example_shape(b), "dtype": dtype, "layout": layout}, Peer(compiled=True), "")
    product = Product(blueprint, (a, b, bias), lambda filter, scale: emit(MULTIPLY, filter, scale), [1, 0])
    if context.trains:
        yield from with_a_bias_gradient(lambda: product.proposal(fusion, context))
    else:
        yield product.proposal(fusion, context)


def _has_a_weight(a: fx.Node, b: fx.Node, context: Context) -> bool:
    """In training, whether it is a forward pass or a data gradient, and so no weight gradient."""
    if not context.trains:
        return context.weights.decide(b)
    while b.target in (aten.permute.default, CONVERT, MOVE):
        b = b.args[0]
    return b.op == "placeholder" and value(a).stride(1) == 1


def _without_padded_rows(a: fx.Node, product: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The product's input and result, without any rows that Inductor has padded on and then sliced off."""
    if a.target is aten.constant_pad_nd.default and list(a.args[1][:3]) == [0, 0, 0] and len(product.users) == 1:
        [cut], unpadded = product.users, a.args[0]
        is_from_the_top = cut.target is aten.slice.Tensor and cut.args[1:3] in ((0, 0), (0, None)) and not cut.args[4:]
        if is_from_the_top and always_equal(value(cut).shape[:1], value(unpadded).shape[:1]):
            return unpadded, cut
    return a, product
