"""Turns a chain into a product's operands: its scales become one, and its shifts one bias.

The scale goes into the filter, unless that is float16, whose range is too narrow for some weights. There the scale and
the bias stay in float32, for the epilogue. So what is built never depends on a weight's value.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import fx

from ....ops.tensor import packed_strides
from ...peers import Peer
from ..nodes import VIEWS, aten, converted, emit, filled, inverse, unconverted, uncopied, value
from ..session import Fused
from .chain import ADD, DIVIDE, MULTIPLY, SUBTRACT, Chain
from .proposal import Context, Proposal

_LARGE_FLOAT16 = 2.0**15

Term: TypeAlias = fx.Node | float  # a float32 vector with a number for each channel, or one number for all


class Product:
    """A convolution or a linear layer, before its epilogue.

    `scaled` multiplies a float32 filter by a vector with a number for each channel of the result. `arranged` adds up
    the model's filter into that of a transposed convolution. `order` lists the graph's filter's dimensions from the
    outermost in memory.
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

    def proposal(self, chain: Chain, context: Context) -> Proposal:
        """The product with the whole chain."""
        channels = int(value(chain.last).shape[chain.axis])
        with chain.last.graph.inserting_before(chain.last):
            scale, shift = self._folded(chain, channels)
            filter, scale = self._filter_and_scale(scale)
            if shift and self._dtype != torch.float16:
                shift = converted(shift, self._dtype)
            terms = [shift, chain.residual and _as_the_result(chain), scale]
            terms.append(chain.sample_bias and emit(aten.reshape.default, chain.sample_bias, [-1, channels]))
            is_constant = context.constant_weights and context.weights.decide(filter)
            if is_constant:
                filter = _laid_out(filter, self._order)
        settings = {"bias": bool(shift), "bias_dtype": shift and value(shift).dtype, "channel_scale": bool(scale)}
        taken = (self._fused.words, "bias" if self._bias else "", *chain.words)
        words = ", ".join(word for word in taken if word) or "nothing"
        fused = self._fused._replace(
            settings=self._fused.settings | chain.settings | settings,
            peer=self._peer(chain),
            words=f"fused: {words} ({chain.end})",
            has_constant_filter=is_constant and self._fused.op != "matmul",  # which has no forms
        )
        return Proposal(fused, [uncopied(self._x), filter, *(term for term in terms if term)], chain)

    def _peer(self, chain: Chain) -> Peer:
        has_steps = chain.words or (self._bias and self._fused.op != "matmul")
        return self._fused.peer._replace(finishes=bool(has_steps) and chain.must_be_stored)

    def _folded(self, chain: Chain, channels: int) -> tuple[fx.Node | None, fx.Node | None]:
        """The product's scale and shift, with a number for each channel. None where there is none."""
        if not chain.affine:
            return None, self._bias

        def vector(node: fx.Node) -> fx.Node:
            flat = converted(_flat(node), torch.float32)
            return flat if value(flat).shape == (channels,) else emit(aten.expand.default, flat, [channels])

        scale: Term | None = None
        shift: Term | None = self._bias and vector(unconverted(self._bias))
        for operator, given in chain.affine:
            term = vector(given) if isinstance(given, fx.Node) else float(given)
            if operator in (ADD, SUBTRACT):
                shift = _combined(ADD, shift, _combined(MULTIPLY, term, -1.0) if operator is SUBTRACT else term)
                continue
            if operator is DIVIDE:
                term = emit(aten.reciprocal.default, term) if isinstance(term, fx.Node) else 1 / term
            scale, shift = _combined(MULTIPLY, scale, term), None if shift is None else _combined(MULTIPLY, shift, term)
        scale, shift = (filled(self._filter, channels, t) if isinstance(t, float) else t for t in (scale, shift))
        return scale, shift

    def _filter_and_scale(self, scale: fx.Node | None) -> tuple[fx.Node, fx.Node | None]:
        """The graph's filter, and the scale that is left for its epilogue."""
        folds = bool(scale) and self._dtype != torch.float16
        if not (folds or self._arranged):
            return self._filter, scale
        filter = converted(unconverted(self._filter), torch.float32)
        if scale and folds:
            filter, scale = self._scaled(filter, scale), None
        if self._arranged:
            filter = self._arranged(filter)
        if self._dtype == torch.float16:
            filter, excess = _within_float16(filter)
            scale = emit(MULTIPLY, scale, excess) if scale else excess
        return converted(filter, self._dtype), scale


def _combined(operator: Any, first: Term | None, second: Term) -> Term:
    """The sum or the product. With no first term, it is the second."""
    if first is None:
        return second
    if isinstance(first, fx.Node) or isinstance(second, fx.Node):
        return emit(operator, *((first, second) if isinstance(first, fx.Node) else (second, first)))
    return first + second if operator is ADD else first * second


def _within_float16(filter: fx.Node) -> tuple[fx.Node, fx.Node]:
    """A transposed convolution's filter with each channel divided so that it fits, and the divisors: mostly 1."""
    taps = list(range(2, value(filter).ndim))
    peaks = emit(aten.amax.default, emit(aten.abs.default, filter), [0, *taps], True)
    excess = emit(aten.clamp_min.default, emit(MULTIPLY, peaks, 1 / _LARGE_FLOAT16), 1.0)
    return emit(DIVIDE, filter, excess), _flat(excess)


def _flat(node: fx.Node) -> fx.Node:
    """In one dimension. A view is undone rather than viewed again, since every node adds to the time to compile."""
    if node.target in VIEWS:
        return _flat(node.args[0])
    return node if value(node).ndim == 1 else emit(aten.reshape.default, node, [-1])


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
