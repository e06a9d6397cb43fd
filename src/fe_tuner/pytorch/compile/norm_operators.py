"""One operator for each pass of a norm in training, on every device, in the place of PyTorch's many.

Both give float32, with their dimensions in `order` from the outermost in memory. With no `groups`, it is a batch norm.
That may be given its last two results, and then adds nothing up.
"""

from typing import Any

import torch
from torch import Tensor

from .. import norms
from ..op import define
from ..switches import no_autocast
from .nodes import packed_in_order


def _forward(x: Tensor, weight: Any, bias: Any, groups: int, eps: float, order: list[int], *given: Tensor) -> Any:
    with no_autocast(x.device):
        y, *statistics = norms.normalized(x, weight, bias, groups, eps, *given)
        return packed_in_order(y, order), *(each.clone() if given else each.contiguous() for each in statistics)


def _backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, groups: int, order: list[int], *given: Tensor
) -> Any:
    with no_autocast(x.device):
        dx, *sums = norms.gradients(dy, x, mean, rstd, weight, groups, *given)
        return packed_in_order(dx, order), *(each.clone() if given else each for each in sums)


def _forward_shapes(x: Tensor, weight: Any, bias: Any, groups: int, eps: float, order: list[int], *_: Any) -> Any:
    return _results(x, order, (x.shape[0], groups) if groups else x.shape[1:2])


def _backward_shapes(
    dy: Tensor, x: Tensor, mean: Any, rstd: Any, weight: Any, groups: int, order: list[int], *_: Any
) -> Any:
    return _results(x, order, x.shape[1:2])


def _results(x: Tensor, order: list[int], others: Any) -> tuple[Tensor, ...]:
    first = torch.empty_permuted(x.shape, order, dtype=torch.float32, device=x.device)
    return first, first.new_empty(others), first.new_empty(others)


def _defined(name: str, tensors: str, numbers: str, run: Any, shapes: Any) -> Any:
    given = "Tensor? first=None, Tensor? second=None"
    return define(name, f"({tensors}, {numbers}, int[] order, {given}) -> (Tensor, Tensor, Tensor)", run, shapes)


NORM = _defined("norm", "Tensor x, Tensor? weight, Tensor? bias", "int groups, float eps", _forward, _forward_shapes)
_SAVED = "Tensor dy, Tensor x, Tensor mean, Tensor rstd, Tensor? weight"
NORM_BACKWARD = _defined("norm_backward", _SAVED, "int groups", _backward, _backward_shapes)
DECOMPOSITIONS = {NORM: _forward, NORM_BACKWARD: _backward}


class Normalization(torch.autograd.Function):  # type: ignore[misc]
    """NORM under autograd. A compiler traces through it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, groups: int, eps: float, order: list[int]) -> Any:
        y, mean, rstd = NORM(x, weight, bias, groups, eps, order)
        ctx.settings = groups, eps, order
        ctx.save_for_backward(x, mean, rstd, weight)
        ctx.mark_non_differentiable(mean, rstd)
        return y, mean, rstd

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        (x, mean, rstd, weight), (groups, eps, order) = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled():  # a second derivative will follow, also through the statistics
            _, mean, rstd = _forward(x, None, None, groups, eps, order)
            gradients = _backward(dy, x, mean, rstd, weight, groups, order)
        else:
            gradients = NORM_BACKWARD(dy, x, mean, rstd, weight, groups, order)
        return *(each if is_needed else None for each, is_needed in zip(gradients, ctx.needs_input_grad)), *[None] * 3
