"""Attention whose sizes vary. It becomes one layer, which finds each size's plan as `accelerate` would."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import private
from ..aten import ATTENTION, Call, describe, has_symbolic_sizes, is_plain, split
from ..op import RUN, layer_name
from ..switches import autocast_dtype, switches_for
from ..tensors import example_size, order_of
from . import prepare
from .nodes import always_equal
from .session import Session


class Varying(NamedTuple):
    """A call whose sizes vary, described at its present size. It is one of a compilation's decisions."""

    call: Call
    settings: dict[str, Any]  # its arguments other than tensors
    order: list[int]  # of its result's dimensions in eager, from the outermost in memory
    layer: str = ""

    def holds(self, session: Session) -> bool:
        return True  # it was decided before the cache was asked, whose key has the layer's name

    def adopt(self, session: Session) -> None:
        session.add_attention(self.layer, self.call.graphs["forward"], self.settings, self.order)


def route_varying(module: fx.GraphModule, session: Session) -> list[Varying]:
    """Replace such calls in Dynamo's graph by their layers, and tune each one's present size."""
    found: list[Varying] = []
    for node in prepare.calls_of_attention(module):
        if (own := varying(node)) and session.takes(own.call.device):
            graph = own.call.graphs["forward"]
            identity = [graph.key, own.settings, own.order, repr(switches_for(graph))]
            own = own._replace(layer=layer_name(identity, own.call.device, session.router.name))
            if own not in found:
                session.expect_attention(own.call)
                own.adopt(session)
                found.append(own)
            operands, _ = split(ATTENTION, node.args, node.kwargs)
            node.target, node.args, node.kwargs = attend, (own.layer, own.order, own.settings, *operands), {}
    return found


def varying(node: fx.Node) -> Varying | None:
    """Describe a call of attention, if its sizes vary and it is worth a plan for each."""
    nodes, (by_position, by_name) = split(ATTENTION, node.args, node.kwargs)
    operands, result = list(map(prepare.example, nodes)), prepare.example(node)
    is_dense = (dynamo := private.dynamo()) and all(is_plain(each, dynamo.FakeTensor) for each in operands)
    if not (is_dense and has_symbolic_sizes(operands)):
        return None
    # Keys that vary by themselves are mostly a cache that grows, so each step of decoding would wait for a new plan.
    queries, keys = (each.shape[-2] for each in operands[:2])
    if isinstance(keys, torch.SymInt) and not always_equal([queries], [keys]):
        return None
    at_this_size = list(map(_at_this_size, operands))
    if any(each is None for each in at_this_size):
        return None
    given = dict(zip(ATTENTION.parameters[ATTENTION.operands :], by_position)) | by_name
    settings = {name: _pinned(value) for name, value in given.items()}
    if any(isinstance(value, fx.Node) for value in settings.values()):
        return None
    call = describe(ATTENTION, at_this_size, ((), settings), result.dtype)
    if isinstance(call, str):
        return None
    return Varying(call._replace(device=result.device), settings, order_of(result.stride()))


def _at_this_size(tensor: torch.Tensor) -> torch.Tensor | None:
    """A meta tensor with the sizes of the call that is being compiled. None if they depend on a tensor's values."""
    shape, strides = ([*map(example_size, sizes)] for sizes in (tensor.shape, tensor.stride()))
    return None if None in shape + strides else torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def _pinned(setting: Any) -> Any:
    """A symbolic float's present value, which Dynamo then guards on. Any other setting is returned as it is."""
    pinned = prepare.number(setting) if isinstance(prepare.example(setting), torch.SymFloat) else None
    return setting if pinned is None else pinned


def attend(layer: str, order: Sequence[int], settings: dict[str, Any], *operands: torch.Tensor) -> torch.Tensor:
    """What AOTAutograd traces in the place of the call."""
    if any(map(prepare.is_transformed_or_dual, operands)):
        return ATTENTION.original(*operands, **settings)
    tensors = [*operands[:3], *map(_without_repeats, operands[3:])]
    if dtype := autocast_dtype(operands[0].device.type):
        tensors = [each.to(dtype) if each.is_floating_point() else each for each in tensors]
    return RUN(layer, tensors, list(order))[0]


def _without_repeats(mask: torch.Tensor) -> torch.Tensor:
    """The mask before it was expanded, since a cast would write every repeated row."""
    return mask[tuple(slice(1 if always_equal([stride], [0]) else None) for stride in mask.stride()[:-1])]
