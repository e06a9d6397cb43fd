"""Turns a chain into a product's operands: its scales go into the filter, and its shifts into one bias."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from ....ops.tensor import packed_strides
from ...peers import Peer
from ..nodes import VIEWS, aten, converted, emit, inverse, unconverted, uncopied, value
from ..session import Fused
from .chain import ADD, DIVIDE, MULTIPLY, SUBTRACT, Chain
from .proposal import Context, Proposal

_ROOM = 8  # by which live weights may grow before float16 overflows
_ONE_ROUNDING = 2.0**-10


class Product:
    """A convolution or a linear layer, before its epilogue.

    `scaled` multiplies a float32 filter by a vector with a number for each channel of the result. `arranged` makes the
    graph's filter of the model's, and `order` lists that one's dimensions from the outermost in memory.
    """

    def __init__(
        self,
        fused: Fused,
        operands: tuple[fx.Node, fx.Node, fx.Node | None],
        scaled: Callable[[fx.Node, fx.Node], fx.Node],
        order: list[int],
        arranged: Callable[[fx.Node], fx.Node] | None = None,
    ) -> None:
        self._fused, (self._x, self._filter, self._bias) = fused, operands
        self._scaled, self._order, self._arranged = scaled, order, arranged
        self._dtype = value(self._filter).dtype

    def proposals(self, chain: Chain, context: Context) -> Iterator[Proposal]:
        """The product with the whole chain, unless float16 cannot hold what folding gives."""
        with chain.last.graph.inserting_before(chain.last):
            scale, shift = self._folded(chain)
            filter, settings = self._filter_with(scale), chain.settings
            terms = [converted(shift, self._dtype)] if shift else []
            if shift and not self._fits(shift, context):
                return
            if chain.residual:
                terms.append(_as_the_result(chain))
            if scale and not self._fits(filter, context):
                filter, settings = self._filter_with(None), settings | {"channel_scale": True}
                terms.append(scale)
            if chain.sample_bias:
                terms.append(emit(aten.reshape.default, chain.sample_bias, [-1, int(value(chain.last).shape[1])]))
            filter = converted(filter, self._dtype)
            is_constant = context.constant_weights and context.weights.decide(filter)
            if is_constant:
                filter = _laid_out(filter, self._order)
        taken = (self._fused.words, "bias" if self._bias else "", *chain.words)
        words = ", ".join(word for word in taken if word) or "nothing"
        fused = self._fused._replace(
            settings=self._fused.settings | settings | {"bias": bool(shift)},
            peer=self._peer(chain),
            words=f"fused: {words} ({chain.end})",
            has_constant_filter=is_constant and self._fused.op != "matmul",  # which has no forms
        )
        yield Proposal(fused, [uncopied(self._x), filter, *terms], chain)

    def _peer(self, chain: Chain) -> Peer:
        has_steps = chain.words or (self._bias and self._fused.op != "matmul")
        return self._fused.peer._replace(finishes=bool(has_steps) and chain.must_be_stored)

    def _folded(self, chain: Chain) -> tuple[fx.Node | None, fx.Node | None]:
        """The product's scale and shift, in float32 with a number for each channel. None where there is none."""
        channels, like = int(value(chain.last).shape[chain.axis]), self._filter
        if not chain.affine:
            return None, self._bias

        def vector(term: Any) -> fx.Node:
            if not isinstance(term, fx.Node):  # made from the filter, so that the weights decide it
                return emit(aten.full_like.default, _first_of(like, channels), term, dtype=torch.float32)
            flat = converted(_flat(term), torch.float32)
            return flat if value(flat).shape == (channels,) else emit(aten.expand.default, flat, [channels])

        scale, shift = None, self._bias and vector(unconverted(self._bias))
        for operator, term in chain.affine:
            term = vector(term)
            if operator in (ADD, SUBTRACT):
                term = emit(aten.neg.default, term) if operator is SUBTRACT else term
                shift = emit(ADD, shift, term) if shift else term
            else:
                term = emit(aten.reciprocal.default, term) if operator is DIVIDE else term
                scale, shift = emit(MULTIPLY, scale, term) if scale else term, shift and emit(MULTIPLY, shift, term)
        return scale, shift

    def _filter_with(self, scale: fx.Node | None) -> fx.Node:
        if not (scale or self._arranged):
            return self._filter
        filter = converted(unconverted(self._filter), torch.float32)
        filter = self._scaled(filter, scale) if scale else filter
        return self._arranged(filter) if self._arranged else filter

    def _fits(self, node: fx.Node, context: Context) -> bool:
        """Whether the graph's dtype holds the node's present values, without overflow or underflow."""
        if self._dtype != torch.float16 or value(node).dtype == torch.float16 or not context.weights.decide(node):
            return True
        return context.weights.test(node, _fits_float16)


def _fits_float16(exact: torch.Tensor) -> bool:
    has_room = exact.abs().max() * _ROOM < torch.finfo(torch.float16).max
    # A bias is added to a result of the same dtype, so its underflow does no harm.
    keeps_digits = exact.ndim == 1 or (exact.half() - exact).norm() <= _ONE_ROUNDING * exact.norm()
    return bool(has_room and keeps_digits)


def _flat(node: fx.Node) -> fx.Node:
    """In one dimension. A view is undone rather than viewed again, since every node adds to the time to compile."""
    if node.target in VIEWS:
        return _flat(node.args[0])
    return node if value(node).ndim == 1 else emit(aten.reshape.default, node, [-1])


def _first_of(filter: fx.Node, count: int) -> fx.Node:
    for _ in range(value(filter).ndim):
        filter = emit(aten.select.int, filter, 0, 0)
    return emit(aten.expand.default, filter, [count])


def _as_the_result(chain: Chain) -> fx.Node:
    """The residual in the shape of the product's own result."""
    residual = uncopied(chain.residual)
    for view in reversed(chain.views[: chain.residual_views]):
        if view.target is aten.permute.default:
            residual = emit(aten.permute.default, residual, inverse(view.args[1]))
        else:
            residual = emit(aten.reshape.default, residual, [-1, int(value(view).shape[-1])])
    return residual


def _laid_out(node: fx.Node, order: list[int]) -> fx.Node:
    shape, strides = value(node).shape, value(node).stride()
    if all(size == 1 or own == wanted for size, own, wanted in zip(shape, strides, packed_strides(shape, order))):
        return node
    packed = emit(aten.clone.default, emit(aten.permute.default, node, order), memory_format=torch.contiguous_format)
    return emit(aten.permute.default, packed, inverse(order))
