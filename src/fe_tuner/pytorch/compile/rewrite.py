"""Replaces each layer, with what can be fused to it, by a call of a plan, where that beats what Inductor would run."""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ...errors import ArgumentError
from ...workers import ahead
from ..aten import SYMBOLIC, has_symbolic_sizes
from ..lowering import RUN_INTO
from ..op import RUN, layers
from ..tensors import order_of
from .decisions import Decision, Outlook, Proposed, Remark
from .fusing import convolution, group_norm, layer_norm, linear
from .fusing.proposal import Context, Proposal
from .nodes import IS_LAYER, emit, example_shape, is_layer, is_tensor, item, readers_before, value
from .session import Blueprint, Session
from .weights import Weights

Accept = Callable[[Blueprint, tuple[int, ...], torch.device], str | None]  # gives the name of a layer that is taken
Note = Callable[[str, str], object]


class Kind(NamedTuple):
    """A kind of layer: the operators at which it starts, and what proposes fusions from such a node, best first."""

    targets: Collection[Any]
    proposals: Callable[[fx.Node, Context], Iterator[Proposal]]


INFERENCE = tuple(Kind(module.TARGETS, module.proposals) for module in (convolution, linear, group_norm, layer_norm))


def rewrite(
    graph: fx.Graph, session: Session, context: Context, kinds: Sequence[Kind], decisions: list[Decision]
) -> bool:
    """Rewrite the graph in place, and add to `decisions`. Returns whether its activations are now channels last."""
    has_looked_ahead = False

    def accept(blueprint: Blueprint, shape: tuple[int, ...], device: torch.device) -> str | None:
        nonlocal has_looked_ahead
        if not has_looked_ahead and session.needs_notice(blueprint, shape):
            has_looked_ahead = True
            session.expect(likely := _likely_layers(graph, session, context, kinds), device)
            decisions.append(Outlook(likely, device))
        name = session.accept(blueprint, shape, device)
        decisions.append(Proposed(blueprint, shape, device, name))
        return name

    def note(subject: str, reason: str) -> None:
        decisions.append(remark := Remark(((subject, "PyTorch", reason),)))
        remark.adopt(session)

    try:
        return _replace_layers(graph, session, context, kinds, accept, note)
    finally:
        ahead.abandon()


def _likely_layers(
    graph: fx.Graph, session: Session, context: Context, kinds: Sequence[Kind]
) -> list[tuple[Blueprint, tuple[int, ...]]]:
    """The layers that the rewrite will ask for if every one wins. They are found by rewriting a copy."""
    twin, found = copy.deepcopy(graph), []

    def accept(blueprint: Blueprint, shape: tuple[int, ...], device: torch.device) -> str:
        name = session.layer_for(blueprint, blueprint.graph(shape), device)
        found.append((blueprint, shape))
        return name

    twin.eliminate_dead_code()
    context = context._replace(weights=Weights(twin, context.weights.given))
    _replace_layers(twin, session, context, kinds, accept, lambda subject, reason: None)
    return found


def keep_the_layout(graph: fx.Graph, session: Session, context: Context, kinds: Sequence[Kind]) -> None:
    """Make layers of those that have lost and are channels first, so that PyTorch's kernels run channels last."""

    def accept(blueprint: Blueprint, shape: tuple[int, ...], device: torch.device) -> str:
        return session.layer_for(blueprint, blueprint.graph(shape), device)

    def bare(kind: Kind, node: fx.Node, context: Context) -> Iterator[Proposal]:
        is_first = any(is_tensor(each) and value(each).stride(1) != 1 for each in node.args[:2])
        for proposal in kind.proposals(node, context) if is_first else ():
            if not proposal.fusion.words and proposal.blueprint.peer.layout == "nhwc":
                yield proposal

    kinds = [kind._replace(proposals=functools.partial(bare, kind)) for kind in kinds]
    _replace_layers(graph, session, context, kinds, accept, lambda subject, reason: None)


def _replace_layers(
    graph: fx.Graph, session: Session, context: Context, kinds: Sequence[Kind], accept: Accept, note: Note
) -> bool:
    for kind in kinds:
        for node in [node for node in graph.nodes if node.target in kind.targets]:
            if context.constant_weights and context.weights.decide(node):  # it will be computed only once
                continue
            try:
                if session.takes(value(node.args[0]).device):
                    if context.trains and has_symbolic_sizes(value(each) for each in node.args if is_tensor(each)):
                        raise ArgumentError(SYMBOLIC)
                    _apply_first_to_win(kind.proposals(node, context), accept)
            except ArgumentError as error:
                shapes = ", ".join(str(list(value(each).shape)) for each in node.args if is_tensor(each))
                note(f"{node.target.overloadpacket.__name__}({shapes})", str(error))
        if kind.targets == convolution.TARGETS:
            context = context._replace(channels_last=any(map(is_layer, graph.nodes)))
    graph.eliminate_dead_code()
    return context.channels_last


def _apply_first_to_win(proposals: Iterator[Proposal], accept: Accept) -> None:
    for proposal in proposals:
        x, early = proposal.operands[0], readers_before(filter(None, proposal.others), proposal.fusion.last)
        blueprint = proposal.blueprint._replace(varies=has_symbolic_sizes([value(x)]))
        is_sound = {*early, *proposal.others}.isdisjoint(proposal.operands) and proposal.fits_its_graph()
        if is_sound and (name := accept(blueprint, example_shape(x), value(x).device)):
            return _write_in_place(proposal, name) if proposal.into else _apply(proposal, name, sorted(early))
        for operand in dict.fromkeys(proposal.operands):
            _erase_unused(operand)


def _apply(proposal: Proposal, name: str, early: list[fx.Node]) -> None:
    last, views = proposal.fusion.last, proposal.fusion.views
    replaced, outputs = (last, *proposal.others), layers[name].graph.outputs
    orders = [
        range(len(own.shape)) if views and node else order_of(value(node).stride() if node else own.strides)
        for node, own in itertools.zip_longest(replaced, outputs)
    ]
    with last.graph.inserting_before(last):
        layer = emit(RUN, name, proposal.operands, list(itertools.chain(*orders)))
        layer.meta[IS_LAYER] = True
        results = {node: item(layer, place) for place, node in enumerate(replaced) if node}
        for view in views:
            results = {node: emit(view.target, result, *view.args[1:]) for node, result in results.items()}
        sums = [item(layer, place) for place in range(len(replaced), len(outputs))]
    for node in early:
        last.prepend(node)
    for node, result in results.items():
        node.replace_all_uses_with(result)
    if proposal.then:
        proposal.then(sums)
    for node in results:
        _erase_unused(node)


def _write_in_place(proposal: Proposal, name: str) -> None:
    placed: fx.Node = proposal.into
    with placed.graph.inserting_before(placed):
        layer = emit(RUN_INTO, name, proposal.operands, *placed.args[1:])
    layer.meta[IS_LAYER] = True
    placed.replace_all_uses_with(layer)
    _erase_unused(placed)


def _erase_unused(last: fx.Node) -> None:
    """Erase a node and what only it read, so that other fusions count the true readers of the rest."""
    waiting = [last]
    while waiting:
        node = waiting.pop()
        if node.op == "call_function" and not node.users and not node.is_impure():
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            waiting += [each for each in inputs if not each.users]
