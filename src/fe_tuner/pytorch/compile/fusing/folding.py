"""Folds the affine steps after a product: their scales become one, and their shifts one bias.

The scale goes into the filter, unless that is float16, whose range is too narrow for some weights. There the scale and
the bias stay in float32, for the epilogue. So what is built never depends on a weight's value.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from ....fusion.epilogue import CORE, Operand
from ....fusion.expression import Call, Term
from ....ops.tensor import packed_strides
from ...peers import Peer
from ..nodes import aten, converted, emit, filled, inverse, unconverted, uncopied, value
from ..session import Blueprint
from .growth import ADD, DIVIDE, MULTIPLY, SUBTRACT, Fusion, Input
from .proposal import Context, Proposal, flat, proposal

_LARGE_FLOAT16 = 2.0**15

Vector: TypeAlias = fx.Node | float  # a float32 vector with a number for each channel, or one number for all


class Product:
    """A convolution or a linear layer, before its epilogue.

    `scaled` multiplies a float32 filter by a vector with a number for each channel of the result. `arranged` adds up
    the model's filter into that of a transposed convolution. `order` lists the graph's filter's dimensions from the
    outermost in memory.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        operands: tuple[fx.Node, fx.Node, fx.Node | None],
        scaled: Callable[[fx.Node, fx.Node], fx.Node],
        order: list[int],
        arranged: Callable[[fx.Node], fx.Node] | None = None,
    ) -> None:
        self._blueprint, (self._x, self._filter, self._bias) = blueprint, operands
        self._scaled, self._order, self._arranged = scaled, order, arranged
        self._dtype = value(self._filter).dtype

    def proposal(self, fusion: Fusion, context: Context) -> Proposal:
        """The product with the whole fusion."""
        channels = int(value(fusion.last).shape[fusion.axis])
        with fusion.last.graph.inserting_before(fusion.last):
            scale, shift = scale_and_shift(fusion.affine, self._bias, self._filter, channels)
            filter, scale = self._filter_and_scale(scale)
            # Rounding a shift would move every pixel alike. A mere bias is narrowed, for cuDNN's precompiled kernels.
            is_shifted = any(operator in (ADD, SUBTRACT) for operator, _ in fusion.affine)
            if shift and self._dtype != torch.float16 and not is_shifted:
                shift = converted(shift, self._dtype)
            is_constant = context.constant_weights and context.weights.decide(filter)
            if is_constant:
                filter = _laid_out(filter, self._order)
        start, folded = folded_start(scale, shift, self._dtype)
        taken = (self._blueprint.words, "bias" if self._bias else "", *fusion.words)
        words = ", ".join(word for word in taken if word) or "nothing"
        blueprint = self._blueprint._replace(
            peer=self._peer(fusion),
            words=f"fused: {words} ({fusion.end})",
            has_constant_filter=is_constant and self._blueprint.op != "matmul",  # which has no forms
        )
        return proposal(blueprint, [uncopied(self._x), filter], fusion, start, folded)

    def _peer(self, fusion: Fusion) -> Peer:
        has_steps = fusion.words or (self._bias and self._blueprint.op != "matmul")
        return self._blueprint.peer._replace(finishes=bool(has_steps) and fusion.must_be_stored)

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


def scale_and_shift(
    affine: Sequence[tuple[Any, Any]], bias: fx.Node | None, like: fx.Node, channels: int
) -> tuple[fx.Node | None, fx.Node | None]:
    """What a bias and the affine steps after it come to, with a number for each channel. None where there is none."""
    if not affine:
        return None, bias

    def vector(node: fx.Node) -> fx.Node:
        node = converted(flat(node), torch.float32)
        return node if value(node).shape == (channels,) else emit(aten.expand.default, node, [channels])

    scale: Vector | None = None
    shift: Vector | None = bias and vector(unconverted(bias))
    for operator, given in affine:
        term = vector(given) if isinstance(given, fx.Node) else float(given)
        if operator in (ADD, SUBTRACT):
            shift = _combined(ADD, shift, _combined(MULTIPLY, term, -1.0) if operator is SUBTRACT else term)
            continue
        if operator is DIVIDE:
            term = emit(aten.reciprocal.default, term) if isinstance(term, fx.Node) else 1 / term
        scale, shift = _combined(MULTIPLY, scale, term), None if shift is None else _combined(MULTIPLY, shift, term)
    scale, shift = (filled(like, channels, t) if isinstance(t, float) else t for t in (scale, shift))
    return scale, shift


def folded_start(scale: fx.Node | None, shift: fx.Node | None, dtype: torch.dtype) -> tuple[Term, list[Input]]:
    """The term that applies them to CORE, and its operands."""
    scaled = Call("*", (CORE, "scale")) if scale else CORE
    given = {name: node for name, node in {"shift": shift, "scale": scale}.items() if node}
    inputs = [Input(node, Operand(name, "channel", value(node).dtype != dtype), 0) for name, node in given.items()]
    return Call("+", (scaled, "shift")) if shift else scaled, inputs


def _combined(operator: Any, first: Vector | None, second: Vector) -> Vector:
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
    return emit(DIVIDE, filter, excess), flat(excess)


def _laid_out(node: fx.Node, order: list[int]) -> fx.Node:
    shape, strides = value(node).shape, value(node).stride()
    if all(size == 1 or own == wanted for size, own, wanted in zip(shape, strides, packed_strides(shape, order))):
        return node
    packed = emit(aten.clone.default, emit(aten.permute.default, node, order), memory_format=torch.contiguous_format)
    return emit(aten.permute.default, packed, inverse(order))
