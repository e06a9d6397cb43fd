"""Has a product also make the sums for each channel that training wants of its result, such as a bias's gradient."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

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
    fused, _, end = own.words.partition(" (")
    words = f"{fused}, {words} ({end}".replace("nothing, ", "").removesuffix(" (")
    blueprint = own._replace(settings=own.settings | settings, words=words)
    with contextlib.suppress(ArgumentError):
        graph = blueprint.graph(example_shape(proposal.operands[0]))
        if isinstance(graph, Summed) and _may_pay(graph):
            yield proposal._replace(blueprint=blueprint, then=then)


def _may_pay(graph: Summed) -> bool:
    return graph.inner.sum_length <= _LONGEST_PRODUCT and not getattr(graph.inner, "is_depthwise", False)


def with_a_bias_gradient(propose: Callable[[], Proposal]) -> Iterator[Proposal]:
    """The proposal with the sum of its result, if that is wanted, and then as it is."""
    plain = propose()
    if not (total := is_large(plain.fusion.last) and channel_sum(plain.fusion.last, plain.fusion.axis)):
        yield plain
        return

    for summed in with_sums(plain, {"sums": "y"}, "a bias's gradient", lambda sums: replace_sum(total, sums[0])):
        yield summed
        plain = propose()  # since a rejection erases the nodes of the operands
    yield plain


def replace_sum(total: fx.Node, found: fx.Node) -> None:
    """Put a layer's vector in the place of a node that has the same values, in any shape and dtype."""
    with total.graph.inserting_before(max(total, found.next)):
        shaped = found if value(total).ndim == 1 else emit(aten.reshape.default, found, list(value(total).shape))
        total.replace_all_uses_with(converted(shaped, value(total).dtype))
    total.graph.erase_node(total)


def channel_sum(node: fx.Node, axis: int) -> fx.Node | None:
    """A node that adds up all but this axis of the tensor, or of a view that keeps the axis."""
    rank = value(node).ndim
    for user in node.users:
        is_a_sum = user.target is aten.sum.dim_IntList and not user.kwargs and is_beside(node, user)
        if is_a_sum and user.args[1] and {each % rank for each in user.args[1]} == {*range(rank)} - {axis}:
            return user
        if user.target is aten.permute.default and (found := channel_sum(user, inverse(user.args[1])[axis])):
            return found
        keeps_the_axis = user.target in VIEWS and axis == rank - 1 and value(user).shape[-1:] == value(node).shape[-1:]
        if keeps_the_axis and (found := channel_sum(user, value(user).ndim - 1)):
            return found
    return None
