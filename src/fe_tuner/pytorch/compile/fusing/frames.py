"""Gives a convolution its frame: the slices that it reads and writes in place, and a prologue."""

import math

from torch import fx

from ....fusion.epilogue import CORE, MOST_OPERANDS
from ....fusion.expression import substituted, text
from ....fusion.syntax import MOST_CALLS
from ....ops.framed.graph import INPUT, Framed
from ...lowering import PLACE
from ..nodes import example_shape, has_the_shape_of, value
from .folding import folded_start, scale_and_shift
from .growth import FOLDED_TERMS, Growth, is_stored
from .proposal import Context, Proposal, as_operands
from .slices import in_memory


def framed(proposal: Proposal, context: Context) -> Proposal:
    """The proposal itself if a frame would do nothing. A grouped or transposed layer's best plans would only copy."""
    if proposal.blueprint.op != "conv" or proposal.blueprint.settings["groups"] > 1:
        return proposal
    with proposal.fusion.last.graph.inserting_before(proposal.fusion.last):
        return _with_slices(_with_a_prologue(proposal, context))


def _with_a_prologue(proposal: Proposal, context: Context) -> Proposal:
    """Only for a filter with one tap, since each tap computes the prologue again."""
    (x, w, *operands), blueprint = proposal.operands, proposal.blueprint
    if math.prod(value(w).shape[2:]) > 1:
        return proposal
    if not (source := _source_in_memory(x)) or value(source).dtype != value(x).dtype:
        return proposal
    fusion = Growth(value(x).dtype, context.weights).between(source, x)
    if not (fusion and fusion.words) or any(each.operand.kind == "element" for each in fusion.inputs):
        return proposal
    if len(fusion.inputs) + FOLDED_TERMS * bool(fusion.affine) + len(operands) > MOST_OPERANDS:
        return proposal
    start, folded = folded_start(*scale_and_shift(fusion.affine, None, w, value(x).shape[1]), value(x).dtype)
    inputs = {each.operand.name: each for each in (*folded, *fusion.inputs)}
    names = {name: f"p{place + 1}" for place, name in enumerate(inputs)}
    term = substituted(substituted(fusion.term, {CORE: start}), names | {CORE: INPUT})
    kinds = {names[name]: each.operand.words for name, each in inputs.items()} | blueprint.settings.get("operands", {})
    settings = blueprint.settings | {"prologue": text(term), "operands": kinds}
    blueprint = blueprint._replace(settings=settings, words=f"{blueprint.words}, after {', '.join(fusion.words)}")
    graph = blueprint.graph(example_shape(x))
    assert isinstance(graph, Framed)
    own = as_operands(list(inputs.values()), graph.prologue_operands, fusion)
    return proposal._replace(blueprint=blueprint, operands=[source, w, *own, *operands])


def _source_in_memory(x: fx.Node) -> fx.Node | None:
    """The channels-last tensor in memory that x is computed from. None if there is none, or x is stored anyway."""
    node = x
    for _ in range(MOST_CALLS + 1):
        if in_memory(node):
            return None if node is x else node
        is_stored_anyway = len(x.users) > 1 if node is x else is_stored(node)
        alike = (each for each in node.all_input_nodes if has_the_shape_of(x, each))
        if is_stored_anyway or not (node := next(alike, None)):
            break
    return None


def _with_slices(proposal: Proposal) -> Proposal:
    last, blueprint = proposal.fusion.last, proposal.blueprint
    found = [in_memory(operand) if place != 1 else None for place, operand in enumerate(proposal.operands)]
    into = next((user for user in last.users if len(last.users) == 1 and user.target is PLACE), None)
    pitches = (*(each.pitch if each else 0 for each in found), into.args[3] if into else 0, *[0] * len(proposal.others))
    if not any(pitches):
        return proposal
    peer = blueprint.peer._replace(finishes=blueprint.peer.finishes or bool(into))
    operands = [each.added() if each else operand for each, operand in zip(found, proposal.operands)]
    return proposal._replace(blueprint=blueprint._replace(pitches=pitches, peer=peer), operands=operands, into=into)
