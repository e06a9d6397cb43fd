"""A group norm or an instance norm, with its activation."""

from collections.abc import Iterator

import torch
from torch import fx

from ....errors import ArgumentError
from ...peers import Peer
from ..nodes import aten, converted, unconverted, uncopied, value
from ..session import Fused
from .chain import longest_chain
from .proposal import Context, Proposal

TARGETS = (aten.native_group_norm.default,)


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    x, weight, bias, *_, groups, eps = node.args
    if [user.args[1] for user in node.users] != [0]:
        raise ArgumentError("its statistics are read too")
    if (weight is None) != (bias is None) or isinstance(groups, fx.Node) or isinstance(eps, fx.Node):
        raise ArgumentError("it has only one of a weight and a bias, or its settings vary")
    [result], narrow = node.users, unconverted(x)
    # Under autocast it runs in float32, between two changes of precision that it can take in.
    chain = longest_chain(result, value(narrow).dtype, None)
    if value(chain.last).dtype != value(narrow).dtype or value(narrow).itemsize > value(x).itemsize:
        narrow, chain = uncopied(x), longest_chain(result, value(x).dtype, None)
    dtype, layout = value(narrow).dtype, "nhwc" if context.channels_last or value(narrow).stride(1) == 1 else "nchw"
    with node.graph.inserting_before(chain.last):
        affine = [unconverted(term) for term in (weight, bias) if term]
        # Weights that are wider than the input, as under autocast, may not fit its dtype.
        own = dtype if all(value(term).dtype == dtype for term in affine) else torch.float32
        affine = [converted(term, own) for term in affine]
    settings = {"groups": groups, "eps": eps, "affine": bool(affine), "dtype": dtype, "layout": layout}
    settings |= {"affine_dtype": own} if affine else {}
    words = f"fused: {', '.join(chain.words) or 'nothing'} ({chain.end})"
    fused = Fused("group_norm", settings | chain.settings, Peer(compiled=True, finishes=True), words)
    yield Proposal(fused, [narrow, *affine], chain)
