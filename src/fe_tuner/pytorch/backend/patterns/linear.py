"""A linear layer, where its epilogue would otherwise cost a pass over its result."""

from collections.abc import Iterator

import torch
from torch import fx

from ....errors import ArgumentError
from ...peers import Peer
from ..nodes import aten, emit, example_shape, value
from ..session import Fused
from .chain import MULTIPLY, longest_chain
from .folding import Product
from .proposal import Context, Proposal

TARGETS = (aten.addmm.default, aten.mm.default)


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    bias, a, b = (None, *node.args)[-3:]
    dtype = value(node).dtype
    if node.kwargs or (bias and value(bias).shape != value(b).shape[1:]) or not context.weights.decide(b):
        raise ArgumentError("it is no linear layer of the model's own weights")
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        raise ArgumentError("an exact float32 product is left to cuBLAS")
    chain = longest_chain(node, dtype, context.weights, views=True)
    if not (chain.words and chain.must_be_stored):
        raise ArgumentError("what follows it costs Inductor no pass of its own")
    # Live weights would be transposed in every call.
    layout = "nt" if context.constant_weights or value(b).stride(0) == 1 else "nn"
    fused = Fused("matmul", {"b": example_shape(b), "dtype": dtype, "layout": layout}, Peer(compiled=True), "")
    product = Product(fused, (a, b, bias), lambda filter, scale: emit(MULTIPLY, filter, scale), [1, 0])
    yield from product.proposals(chain, context)
