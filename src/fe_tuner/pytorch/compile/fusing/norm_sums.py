"""Has the product before each pass of a batch norm make that pass's sums, so that the norm reads its tensors once."""

import functools
import operator
from collections.abc import Iterator

from torch import fx

from ....errors import ArgumentError
from ....fusion.epilogue import CORE, Kind, Operand
from ....fusion.expression import Call, Term, parts, substituted, text
from ..nodes import is_beside, items, unconverted, uncopied, value
from . import convolution, convolution_gradients, norm_gradient
from .growth import Fusion, Input
from .proposal import Context, Proposal
from .sums import is_large, with_sums


def forward_proposals(norm: fx.Node, context: Context) -> Iterator[Proposal]:
    x, _, _, groups, eps, _ = norm.args
    if groups or not is_large(x) or (product := uncopied(x)).target not in convolution.TARGETS:
        return
    try:
        plain = next(convolution.proposals(product, context))
    except ArgumentError:  # the convolution's own turn will say so
        return
    if uncopied(plain.fusion.last) is product and is_beside(product, norm):
        yield from with_sums(plain, {"stats": True, "eps": eps}, "a norm's statistics", functools.partial(_give, norm))


def backward_proposals(norm: fx.Node, context: Context) -> Iterator[Proposal]:
    """Propose a data gradient with all the work from there to the norm's gradient, and with that one's two sums."""

    def give(sums: list[fx.Node]) -> None:
        norm.update_arg(0, unconverted(norm.args[0]))
        _give(norm, sums)

    if norm.args[5] or not is_large(norm.args[1]):
        return
    try:
        forward, gradient = norm_gradient.upstream(norm)
        plain = convolution_gradients.with_an_epilogue(*_from_the_product(norm, forward, gradient), context)
    except ArgumentError:  # the norm's own turn will say so
        return
    # The norm's own pass for its sums would write the gradient only if others read that too.
    peer, words = plain.blueprint.peer._replace(finishes=bool(gradient.kept)), f"fused: {text(gradient.term)}"
    plain = plain._replace(blueprint=plain.blueprint._replace(peer=peer, words=words))
    yield from with_sums(plain, {}, "a norm's sums", give)


def _give(norm: fx.Node, sums: list[fx.Node]) -> None:
    """The norm takes these in the place of making its last two results."""
    for own, given in zip(items(norm)[1:], sums, strict=True):
        if own:
            own.replace_all_uses_with(given)
            norm.graph.erase_node(own)
    norm.args = *norm.args, *sums


def _is_its_own_data_gradient(norm: fx.Node, node: fx.Node) -> bool:
    is_first = node.target is operator.getitem and node.args[1] == 0 and len(node.users) == 1
    return is_first and node.args[0].target in convolution_gradients.TARGETS and is_beside(node, norm)


def _from_the_product(norm: fx.Node, forward: fx.Node, gradient: norm_gradient.Gradient) -> tuple[fx.Node, Fusion]:
    """The node of a convolution's gradients, and the fusion from its data gradient to the norm's gradient."""
    _, x, mean, rstd, *_ = norm.args
    elements = (each for each in gradient.inputs if each.operand.kind == "element")
    if not (source := next((each for each in elements if _is_its_own_data_gradient(norm, each.node)), None)):
        raise ArgumentError("no data gradient leads to it alone")
    inputs = [each for each in gradient.inputs if each is not source]

    def operand(node: fx.Node, name: str, kind: Kind = "channel") -> str:
        inputs.append(Input(node, Operand(name, kind, value(node).dtype != value(x).dtype), 0))
        return name

    centred, rstd = Call("-", (operand(x, "input", "element"), operand(mean, "mean"))), operand(rstd, "rstd")
    result: Term = Call("*", (centred, rstd))
    terms = Call("*", (CORE, result)), CORE
    if CORE in parts(gradient.term) and (affine := [unconverted(each) for each in forward.args[1:3] if each]):
        # As the forward pass computes it, so that both take the same side of an activation's step.
        factor = Call("*", (rstd, operand(affine[0], "weight")))
        result = Call("+", (Call("*", (centred, factor)), operand(affine[1], "bias")))
    term = substituted(gradient.term, {CORE: result, source.operand.name: CORE})
    last = next(iter(gradient.kept), norm.args[0])
    return source.node.args[0], Fusion(last, term=term, inputs=tuple(inputs), sums=terms)
