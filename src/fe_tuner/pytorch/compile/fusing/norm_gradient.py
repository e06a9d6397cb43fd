"""A norm's backward pass, with the pointwise work that leads to its gradient, and a residual's gradient after it."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx

from ....errors import ArgumentError
from ....fusion.epilogue import CORE, MOST_OPERANDS, Operand
from ....fusion.expression import Term, text
from ....fusion.syntax import number
from ....ops.norm_backward.graph import DY, NormBackward
from ...peers import Peer
from ..nodes import after_its_cast, aten, example_shape, is_tensor, items, uncopied, value
from ..norm_operators import NORM, NORM_BACKWARD
from ..session import Blueprint
from . import norm
from .growth import ADD, COPIES, Fusion, Growth, Input, is_stored
from .pointwise import as_term
from .proposal import Context, Proposal, as_operands
from .sums import channel_sums, replace_sums

TARGETS = (NORM_BACKWARD,)

_MOST_NODES = 24
_MOST_ELEMENTS = 3  # operands, which are read twice. With more, it is cheaper to store the gradient


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    (_, x, mean, rstd, *_), (dx, *weight_gradients), given = node.args, items(node), node.args[7:]
    forward, gradient = upstream(node)
    (op, settings), (last, residual) = norm.described(forward, context), _result(dx, Growth(value(x).dtype))
    first, *others = gradient.inputs
    operands = {each.operand.name: each.operand.words for each in others}
    settings |= {"gradient": text(gradient.term), "operands": operands}
    settings |= {"keep_gradient": bool(gradient.kept), "residual": bool(residual)}
    settings |= {"given_sums": True} if given else {}
    totals = channel_sums(last, 1) if "groups" in settings else []
    settings |= {"dx_sum": True} if totals else {}
    taken = {text(gradient.term): gradient.term != DY.name, "residual": residual, "a bias's gradient": totals}
    words = f"fused: {', '.join(filter(taken.__getitem__, taken)) or 'nothing'}"
    blueprint = Blueprint(f"{op}_backward", settings, Peer(compiled=True, finishes=True), words)
    graph = blueprint.graph(example_shape(x))
    assert isinstance(graph, NormBackward)
    with node.graph.inserting_before(last):
        core = [uncopied(first.node), uncopied(x), mean, rstd, *norm.weights(forward, settings), *given]
        inputs = [*core, *as_operands(others, graph.operands[1:], Fusion(last)), *map(uncopied, residual)]
    results = (*weight_gradients[: len(graph.weight_gradients)], *gradient.kept)
    yield Proposal(blueprint, inputs, Fusion(last), results, then=functools.partial(replace_sums, [totals]))


def upstream(node: fx.Node) -> tuple[fx.Node, "Gradient"]:
    """The node of the norm's forward pass, and the work that leads to the gradient of its result."""
    _, x, mean, *_ = node.args
    if mean.target is not operator.getitem or (forward := mean.args[0]).target is not NORM or not items(node)[0]:
        raise ArgumentError("its input needs no gradient, or its forward pass is elsewhere")
    return forward, _Upstream(node, items(forward)[0], Growth(value(x).dtype)).gradient()


def _result(dx: fx.Node, growth: Growth) -> tuple[fx.Node, list[fx.Node]]:
    """The node of dx in the dtype of x, or of its sum with another gradient. In that case, also the other."""
    dx = after_its_cast(dx, growth.dtype)
    if value(dx).dtype != growth.dtype:
        raise ArgumentError("its result is needed in float32")
    for user in dx.users if len(dx.users) == 1 else ():
        others = [each for each in user.args if each is not dx]
        if user.target is ADD and not user.kwargs and len(others) == 1 and is_tensor(others[0]):
            with contextlib.suppress(ArgumentError):
                growth.require_alike(Fusion(dx), user)
                if growth.kind(Fusion(dx), others[0]) == "element" and is_stored(others[0]):
                    return user, others
    return dx, []


class Gradient(NamedTuple):
    term: Term
    inputs: list[Input]  # the first is dy
    kept: list[fx.Node]  # its own node, if others read that too


class _Upstream:
    """Grows a fusion backwards from a norm's gradient. What follows from the norm's `result` is computed again."""

    def __init__(self, backward: fx.Node, result: fx.Node | None, growth: Growth) -> None:
        self._backward, self._growth, self._result = backward, growth, result
        self._like, self._recomputed = Fusion(backward.args[0]), {result} if result else set()
        waiting = set(result.users) if result else set()
        while waiting:
            waiting.remove(node := min(waiting))
            if self._is_pointwise(node) and all(map(self._costs_no_pass, node.all_input_nodes)):
                self._recomputed.add(node)
                waiting |= node.users.keys()

    def gradient(self) -> Gradient:
        """The largest fusion among those that leave Inductor the fewest tensors to write."""
        found = []
        for nodes, kept in self._fusions():
            with contextlib.suppress(ArgumentError):
                found.append(self._as_gradient(nodes, kept))
        if not found:
            raise ArgumentError("its gradient is in float32")
        elements = [[each.node for each in own.inputs if each.operand.kind == "element"] for own in found]
        return min(zip(elements[::-1], found[::-1]), key=lambda pair: sum(not is_stored(n) for n in pair[0]))[1]

    def _fusions(self) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
        """Ever more nodes, and the one that others read too, if any."""
        nodes, kept, waiting = list[fx.Node](), list[fx.Node](), {self._like.last}
        yield [], []
        while waiting and len(nodes) < _MOST_NODES:
            waiting.remove(node := max(waiting))
            if node in self._recomputed or not self._is_pointwise(node):
                continue
            if not node.users.keys() <= {self._backward, *nodes}:
                is_the_gradient = all(each.target in COPIES for each in nodes) and node.target not in COPIES
                if not is_the_gradient or value(node).dtype != self._growth.dtype:
                    continue
                kept = [node]
            nodes, waiting = [*nodes, node], waiting | set(node.all_input_nodes)
            yield nodes, kept

    def _as_gradient(self, nodes: list[fx.Node], kept: list[fx.Node]) -> Gradient:
        inputs: dict[fx.Node, Input] = {}

        def term_of(given: Any) -> Any:
            if isinstance(given, int | float):
                return number(given)
            if given is self._result:
                return CORE
            if given in nodes or given in self._recomputed:
                return term_of(given.args[0]) if given.target in COPIES else as_term(given, term_of)
            if (source := self._unexpanded(given)) not in inputs:
                kind, names = self._growth.kind(self._like, source), [each.operand.name for each in inputs.values()]
                name = (
                    DY.name if kind == "element" and DY.name not in names else f"a{len(names) + (DY.name not in names)}"
                )
                inputs[source] = Input(source, Operand(name, kind, value(source).dtype != self._growth.dtype), 0)
            return inputs[source].operand.name

        term, found = term_of(self._like.last), sorted(inputs.values(), key=lambda each: each.operand != DY)
        elements = sum(each.operand.kind == "element" for each in found)
        if not 0 < elements <= _MOST_ELEMENTS + len(kept) or len(found) > MOST_OPERANDS:
            raise ArgumentError("no expression can hold it")
        return Gradient(term, found, kept)

    def _is_pointwise(self, node: fx.Node) -> bool:
        try:
            self._growth.require_alike(self._like, node)
            if node.target in COPIES:
                self._growth.require_alike(self._like, node.args[0])
                return True
            return as_term(node, lambda given: number(given) if isinstance(given, int | float) else CORE) is not None
        except ArgumentError:
            return False

    def _costs_no_pass(self, node: fx.Node) -> bool:
        return node in self._recomputed or self._is_small(node)

    def _is_small(self, node: fx.Node) -> bool:
        try:
            return self._growth.kind(self._like, node) != "element"
        except ArgumentError:
            return False

    def _unexpanded(self, node: fx.Node) -> fx.Node:
        return node.args[0] if node.target is aten.expand.default and self._is_small(node.args[0]) else node
