"""A fused graph that may replace some nodes, with the nodes of its operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ....fusion.epilogue import CORE
from ....fusion.expression import Term, substituted, text
from ....ops.fused import Fused
from ....ops.summed.graph import Summed
from ....ops.tensor import Tensor
from ..nodes import VIEWS, always_equal, aten, converted, emit, example_shape, inverse, uncopied, value
from ..session import Blueprint
from ..weights import Weights
from .growth import Fusion, Input


class Context(NamedTuple):
    weights: Weights
    constant_weights: bool
    channels_last: bool = False  # whether activations are, because convolutions have become layers
    trains: bool = False


class Proposal(NamedTuple):
    """A graph to replace `fusion.last`. Its operands' nodes exist already, and are erased if it is rejected."""

    blueprint: Blueprint
    operands: list[fx.Node]
    fusion: Fusion
    others: tuple[fx.Node | None, ...] = ()  # what its further outputs replace
    into: fx.Node | None = None  # the node that puts its result into a buffer, which it replaces too
    then: Callable[[list[fx.Node]], None] | None = None  # takes the nodes of its sums, once it is in the graph

    def fits_its_graph(self) -> bool:
        """Whether its nodes have the shapes of the graph's tensors, which a plan's call takes on trust."""
        graph = self.blueprint.graph(example_shape(self.operands[0]))
        results = zip((self.fusion.last, *self.others), graph.outputs)
        size = math.prod if self.fusion.views else tuple
        operands = [(example_shape(node), value(node).dtype) for node in self.operands]
        if operands != [(own.shape, getattr(torch, own.dtype)) for own in graph.inputs]:
            return False
        return all(size(example_shape(node)) == size(own.shape) for node, own in results if node)


def proposal(
    blueprint: Blueprint, core: list[fx.Node], fusion: Fusion, start: Term = CORE, folded: Sequence[Input] = ()
) -> Proposal:
    """The layer on the inputs `core`, with the fusion as its epilogue, from `start` on. That reads `folded`."""
    inputs = {each.operand.name: each for each in (*folded, *fusion.inputs)}
    kinds = {name: "float32 " * each.operand.is_float32 + each.operand.kind for name, each in inputs.items()}
    terms = (substituted(term, {CORE: start}) for term in fusion.terms)
    settings: dict[str, Any] = {"epilogue": ", ".join(map(text, terms)), "operands": kinds}
    settings |= {"sums": ", ".join(map(text, fusion.sums))} if fusion.sums else {}
    graph = blueprint._replace(settings=blueprint.settings | settings).graph(example_shape(core[0]))
    assert isinstance(graph, Fused | Summed)
    with fusion.last.graph.inserting_before(fusion.last):
        operands = as_operands([inputs[each.name] for each in graph.epilogue.operands], graph.operands, fusion)
    anonymous = graph.anonymous
    settings = anonymous.epilogue.arguments | ({"sums": anonymous.sums.text} if isinstance(anonymous, Summed) else {})
    blueprint = blueprint._replace(settings=blueprint.settings | settings)
    return Proposal(blueprint, core + operands, fusion, tuple(node for node, _ in fusion.activations + fusion.earlier))


def as_operands(inputs: Sequence[Input], tensors: Sequence[Tensor], fusion: Fusion) -> list[fx.Node]:
    """Nodes with the shapes and the dtypes of these tensors."""
    return [converted(_as_an_operand(each, fusion), getattr(torch, own.dtype)) for each, own in zip(inputs, tensors)]


def _as_an_operand(given: Input, fusion: Fusion) -> fx.Node:
    if given.operand.kind in ("scalar", "channel"):
        return flat(given.node)
    if given.operand.kind == "sample":
        sizes = value(given.node).shape
        return emit(aten.squeeze.dims, given.node, [n for n in range(1, len(sizes)) if always_equal([sizes[n]], [1])])
    node = uncopied(given.node)
    for view in reversed(fusion.views[: given.views]):  # back to the shape of the layer's own result
        if view.target is aten.permute.default:
            node = emit(aten.permute.default, node, inverse(view.args[1]))
        else:
            node = emit(aten.reshape.default, node, [-1, int(value(view).shape[-1])])
    return node


def flat(node: fx.Node) -> fx.Node:
    """In one dimension. A view is undone rather than viewed again, since every node adds to the time to compile."""
    if node.target in VIEWS:
        return flat(node.args[0])
    return node if value(node).ndim == 1 else emit(aten.reshape.default, node, [-1])
