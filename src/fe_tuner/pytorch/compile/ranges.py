"""Proves that a number or a node is finite or nonzero for all finite weights, from its operators alone."""

from typing import Any

import torch
from torch import fx

from .nodes import CONVERT, MOVE, aten

_LARGEST = torch.finfo(torch.float32).max
_COPIES = (CONVERT, aten.clone.default, MOVE)
_KEEP_FINITE = (aten.add, aten.sub, aten.mul, aten.neg, aten.abs, aten.sigmoid, aten.tanh, aten.sqrt, aten.cat)


def _operator(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _only_moves(node: fx.Node) -> bool:
    return node.target in _COPIES or getattr(node.target, "is_view", False)


def is_finite(term: Any) -> bool:
    """Whether it is never infinite, overflow aside."""
    if not isinstance(term, fx.Node):
        return abs(term) <= _LARGEST
    if _only_moves(term) or _operator(term) in _KEEP_FINITE:
        numbers = (each for each in term.args if isinstance(each, float))
        return all(map(is_finite, (*term.all_input_nodes, *numbers)))
    if _operator(term) is aten.rsqrt:
        return _is_padded(term.args[0])
    if _operator(term) in (aten.reciprocal, aten.div):
        return is_nonzero(term.args[-1]) and all(map(is_finite, term.args[:-1]))
    return term.op == "placeholder"


def is_nonzero(term: Any) -> bool:
    """Whether its reciprocal is finite."""
    if not isinstance(term, fx.Node):
        return abs(term) >= 1 / _LARGEST
    if _only_moves(term):
        return is_nonzero(term.args[0])
    return _operator(term) is aten.sqrt and _is_padded(term.args[0])


def _is_padded(radicand: fx.Node) -> bool:
    """Whether a positive number has been added, as eps is to a variance."""
    if _only_moves(radicand):
        return _is_padded(radicand.args[0])
    is_sum = _operator(radicand) is aten.add and not radicand.kwargs
    return is_sum and isinstance(radicand.args[1], int | float) and radicand.args[1] > 0
