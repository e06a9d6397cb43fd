"""Replaces each layer, with what can be fused to it, by a call of a plan, where that beats what Inductor would run."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import fx

from ...errors import ArgumentError
from ...workers import ahead
from ..aten import has_symbolic_sizes
from ..op import RUN
from ..tensors import order_of
from .decisions import Decision, Outlook, Proposed, Remark
from .fusing import convolution, group_norm, linear
from .fusing.proposal import Context, Proposal
from .nodes import IS_LAYER, emit, example_shape, is_layer, is_tensor, item, value
from .session import Blueprint, Session
from .weights import Weights

Accept = Callable[[Blueprint, tuple[int, ...], torch.device], str | None]  # gives the name of a layer that is taken
Note = Callable[[str, str], object]


def rewrite(graph: fx.Graph, session: Session, weights: Weights, decisions: list[Decision]) -> bool:
    """Rewrite the graph in place, and add to `decisions`. Returns whether it now has a convolution of ours."""
    has_looked_ahead = False

    def accept(blueprint: Blueprint, shape: tuple[int, ...], device: torch.device) -> str | None:
        nonlocal has_looked_ahead
        if not has_looked_ahead and session.needs_notice(blueprint, shape):
            has_looked_ahead = True
            session.expect(likely := _likely_layers(graph, session, weights), device)
            decisions.append(Outlook(likely, device))
        name = session.accept(blueprint, shape, device)
        decisions.append(Proposed(blueprint, shape, device, name))
        return name

    def note(subject: str, reason: str) -> None:
        decisions.append(remark := Remark(((subject, "PyTorch", reason),)))
        remark.adopt(session)

    try:
        return _replace_layers(graph, session, weights, accept, note)
    finally:
        ahead.abandon()


def _likely_layers(graph: fx.Graph, session: Session, weights: Weights) -> list[tuple[Blueprint, tuple[int, ...]]]:
    """The layers that the rewrite will ask for if every one wins. They are found by rewriting a copy."""
    twin, found = copy.deepcopy(graph), []

    def accept(blueprint: Blueprint, shape: tuple[int, ...], device: torch.device) -> str:
        name = session.layer_for(blueprint, blueprint.graph(shape), device)
        found.append((blueprint, shape))
        return name

    twin.eliminate_dead_code()
    _replace_layers(twin, session, Weights(twin, weights.given), accept, lambda subject, reason: None)
    return found


def _replace_layers(graph: fx.Graph, session: Session, weights: Weights, accept: Accept, note: Note) -> bool:
    context = Context(weights, session.constant_weights)
    for kind in (convolution, linear, group_norm):
        for node in [node for node in graph.nodes if node.target in kind.TARGETS]:
            if session.constant_weights and weights.decide(node):  # it will be computed only once
                continue
            try:
                if session.takes(value(node.args[0]).device):
                    _apply_first_to_win(kind.proposals(node, context), accept)
            except ArgumentError as error:
                shapes = ", ".join(str(list(value(each).shape)) for each in node.args if is_tensor(each))
                note(f"{node.target.overloadpacket.__name__}({shapes})", str(error))
        if kind is convolution:
            context = context._replace(channels_last=any(map(is_layer, graph.nodes)))
    graph.eliminate_dead_code()
    return context.channels_last


def _apply_first_to_win(proposals: Iterator[Proposal], accept: Accept) -> None:
    for proposal in proposals:
        x = proposal.operands[0]
        blueprint = proposal.blueprint._replace(varies=has_symbolic_sizes([value(x)]))
        if name := accept(blueprint, example_shape(x), value(x).device):
            return _apply(proposal, name)
        for operand in dict.fromkeys(proposal.operands):
            _erase_unused(operand)


def _apply(proposal: Proposal, name: str) -> None:
    last, views = proposal.fusion.last, proposal.fusion.views
    with last.graph.inserting_before(last):
        order = [0, 1] if views else order_of(value(last).stride())
        layer = emit(RUN, name, proposal.operands, order)
        layer.meta[IS_LAYER] = True
        result = item(layer, 0)
        for view in views:
            result = emit(view.target, result, *view.args[1:])
    last.replace_all_uses_with(result)
    _erase_unused(last)


def _erase_unused(last: fx.Node) -> None:
    """Erase a node and what only it read, so that other fusions count the true readers of the rest."""
    waiting = [last]
    while waiting:
        node = waiting.pop()
        if node.op == "call_function" and not node.users and not node.is_impure():
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            waiting += [each for each in inputs if not each.users]
