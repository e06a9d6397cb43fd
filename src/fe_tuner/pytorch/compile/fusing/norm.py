"""The forward pass of a batch norm, a group norm or an instance norm in training, with its epilogue."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ....errors import ArgumentError
from ...peers import Peer
from ..nodes import converted, items, unconverted, uncopied, value
from ..norm_operators import NORM
from ..session import Blueprint
from .growth import Growth
from .proposal import Context, Proposal, proposal

TARGETS = (NORM,)


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    (result, *statistics), (op, settings) = items(node), described(node, context)
    if result is None:
        raise ArgumentError("nothing reads its result")
    x, dtype = uncopied(node.args[0]), settings["dtype"]
    if given := node.args[6:]:
        settings["given_stats"], statistics = True, []
    else:
        settings |= {"eps": node.args[4]} | ({"stats": True} if "groups" in settings else {})
    fusions = [each for each in Growth(dtype).fusions(result) if value(each.last).dtype == dtype]
    if not fusions:
        raise ArgumentError("its result is needed in float32")
    for fusion in fusions:
        if "groups" in settings or all(each.operand.kind != "sample" for each in fusion.inputs):
            with node.graph.inserting_before(fusion.last):
                core = [x, *given, *weights(node, settings)]
            blueprint = Blueprint(op, settings, Peer(compiled=True, finishes=True), fusion.summary)
            yield proposal(blueprint, core, fusion)._replace(others=tuple(statistics))


def described(norm: fx.Node, context: Context) -> tuple[str, dict[str, Any]]:
    """The builder of a norm's forward pass, and the arguments that both of its passes have."""
    x, weight, bias, groups, *_ = norm.args
    if not (context.channels_last or value(uncopied(x)).stride(1) == 1):
        raise ArgumentError("it is channels first, with no convolution beside it")
    settings = {"affine": bool(weight), "dtype": value(x).dtype, "layout": "nhwc"}
    if weight and any(value(unconverted(each)).dtype != value(x).dtype for each in (weight, bias)):
        settings["affine_dtype"] = torch.float32
    return ("group_norm", settings | {"groups": groups}) if groups else ("batch_norm", settings)


def weights(norm: fx.Node, settings: dict[str, Any]) -> list[fx.Node]:
    dtype = settings.get("affine_dtype", settings["dtype"])
    return [
        each if value(each).dtype == dtype else converted(unconverted(each), dtype) for each in norm.args[1:3] if each
    ]
