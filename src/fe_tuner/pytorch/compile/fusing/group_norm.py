"""A group norm or an instance norm, with its epilogue."""

from collections.abc import Iterator

import torch
from torch import fx

from ....errors import ArgumentError
from ...peers import Peer
from ..nodes import aten, converted, unconverted, uncopied, value
from ..session import Blueprint
from .growth import Growth
from .proposal import Context, Proposal, proposal

TARGETS = (aten.native_group_norm.default,)


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    x, weight, bias, *_, groups, eps = node.args
    if [user.args[1] for user in node.users] != [0]:
        raise ArgumentError("its statistics are read too")
    if (weight is None) != (bias is None) or isinstance(groups, fx.Node) or isinstance(eps, fx.Node):
        raise ArgumentError("it has only one of a weight and a bias, or its settings vary")
    [result], narrow = node.users, unconverted(x)
    # Under autocast it runs in float32, between two changes of precision that it can take in.
    fusions = Growth(value(narrow).dtype).fusions(result)
    if value(fusions[0].last).dtype != value(narrow).dtype or value(narrow).itemsize > value(x).itemsize:
        narrow, fusions = uncopied(x), Growth(value(x).dtype).fusions(result)
    dtype, layout = value(narrow).dtype, "nhwc" if context.channels_last or value(narrow).stride(1) == 1 else "nchw"
    given = [unconverted(term) for term in (weight, bias) if term]
    # Weights that are wider than the input, as under autocast, may not fit its dtype.
    own = dtype if all(value(term).dtype == dtype for term in given) else torch.float32
    settings = {"groups": groups, "eps": eps, "affine": bool(given), "dtype": dtype, "layout": layout}
    settings |= {"affine_dtype": own} if given else {}
    for fusion in (each for each in fusions if value(each.last).dtype == dtype):
        with node.graph.inserting_before(fusion.last):
            affine = [converted(term, own) for term in given]
        blueprint = Blueprint("group_norm", settings, Peer(compiled=True, finishes=True), fusion.summary)
        yield proposal(blueprint, [narrow, *affine], fusion)
