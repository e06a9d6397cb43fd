"""Has a product also make the sums for each channel that training wants of its result, such as a bias's gradient."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from ....errors import ArgumentError
from ....ops.summed.graph import Summed
from ..nodes import VIEWS, aten, converted, emit, example_shape, inverse, is_beside, value
from .proposal import Proposal

# On a smaller result, a pass takes little longer than the launch that merges the partial sums.
FEWEST_BYTES = 8 * 2**20
# With longer sums, cuDNN's kernels beat ours by more than a pass.
_LONGEST_PRODUCT = 1024


def is_large(node: fx.Node) -> bool:
    return value(node).numel() * value(node).itemsize >= FEWEST_BYTES


def with_sums(
    proposal: Proposal, settings: dict[str, Any], words: str, then: Callable[[list[fx.Node]], None]
) -> Iterator[Proposal]:
    """The proposal with these further arguments of its builder, if that may pay. `then` takes the sums' nodes."""
    own = proposal.blueprint
    blueprint = own._replace(settings=own.settings | settings, words=f"{own.words}, with {words}")
    with contextlib.suppress(ArgumentError):
        graph = blueprint.graph(example_shape(proposal.operands[0]))
        if isinstance(graph, Summed) and _may_pay(graph):
            yield proposal._replace(blueprint=blueprint, then=then)


def _may_pay(graph: Summed) -> bool:
    return graph.inner.sum_length <= _LONGEST_PRODUCT and not getattr(graph.inner, "is_depthwise", False)


def with_a_bias_gradient(propose: Callable[[], Proposal]) -> Iterator[Proposal]:
    """The proposal with the sum of its result, if that is wanted, and then as it is."""
    plain = propose()
    if is_large(plain.fusion.last) and (totals := channel_sums(plain.fusion.last, plain.fusion.axis)):
        for summed in with_sums(plain, {"sums": "y"}, "a bias's gradient", functools.partial(replace_sums, [totals])):
            yield summed
            plain = propose()  # since a rejection erases the nodes of the operands
    yield plain


def replace_sums(wanted: list[list[fx.Node]], found: list[fx.Node]) -> None:
    """Put each of a layer's vectors in the place of the nodes that have its values, in any shape and dtype."""
    for totals, vector in zip(wanted, found):
        for total in totals:
            with total.graph.inserting_before(max(total, vector.next)):
                shape = list(value(total).shape)
                shaped = vector if len(shape) == 1 else emit(aten.reshape.default, vector, shape)
                total.replace_all_uses_with(converted(shaped, value(total).dtype))
            total.graph.erase_node(total)


def channel_sums(node: fx.Node, axis: int) -> list[fx.Node]:
    """The nodes that add up all but this axis of the tensor, or of a view that keeps the axis."""
    rank, found = value(node).ndim, []
    for user in (user for user in node.users if is_beside(node, user)):
        # CUDA's autocast asks for a sum in float32.
        if user.target is aten.sum.dim_IntList and user.args[1] and user.kwargs.get("dtype") in (None, torch.float32):
            found += [user] * ({each % rank for each in user.args[1]} == {*range(rank)} - {axis})
        elif user.target is aten.permute.default:
            found += channel_sums(user, inverse(user.args[1])[axis])
        elif user.target in VIEWS and axis == rank - 1 and value(user).shape[-1:] == value(node).shape[-1:]:
            found += channel_sums(user, value(user).ndim - 1)
    return found
