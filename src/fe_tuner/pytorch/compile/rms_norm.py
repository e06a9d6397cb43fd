"""One operator for each pass of an RMS norm. PyTorch has its own on some devices and versions, and none on others."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .. import norms
from ..op import define
from ..switches import no_autocast
from .prepare import CONVOLUTIONS, example, is_plain, number, restate_calls


def _forward(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor]:
    with no_autocast(x.device):
        return (norms.normalized_rows(x, [weight] * (weight is not None), True, eps).contiguous(),)


def _backward(dy: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    with no_autocast(x.device):
        dx, dweight, _ = norms.gradients_of_rows(dy, x, weight, True, eps)
        return dx.contiguous(), dweight


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


# Both give float32.
RMS_NORM = define("rms_norm", "(Tensor x, Tensor? weight, float eps) -> Tensor[]", _forward, lambda x, *_: [_like(x)])
RMS_NORM_BACKWARD = define(
    "rms_norm_backward",
    "(Tensor dy, Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor)",
    _backward,
    lambda dy, x, *_: (_like(x), _like(x).new_empty(x.shape[-1:])),
)
DECOMPOSITIONS = {RMS_NORM: _forward, RMS_NORM_BACKWARD: _backward}


class _RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, weight)
        return RMS_NORM(x, weight, eps)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        run = _backward if torch.is_grad_enabled() else RMS_NORM_BACKWARD  # a second derivative may follow
        x, weight = ctx.saved_tensors
        gradients = run(dy, x, weight, ctx.eps)
        return *(each if is_needed else None for each, is_needed in zip(gradients, ctx.needs_input_grad)), None


def rms_norm(x: Tensor, weight: Any, eps: float, dtype: torch.dtype) -> Tensor:
    return _RmsNorm.apply(x, weight, eps).to(dtype)


def expose_rms_norms(module: fx.GraphModule) -> None:
    """Replace the calls in Dynamo's graph by `rms_norm`, if it has convolutions."""
    if any(node.target in CONVOLUTIONS for node in module.graph.nodes):
        for node in module.graph.find_nodes(op="call_function", target=torch.rms_norm):
            node.target = functional.rms_norm  # which has a signature
        restate_calls(module, {functional.rms_norm: _call})


def _call(result: Tensor, input: fx.Node, normalized_shape: Any, weight: Any, eps: Any) -> Any:
    x = example(input)
    eps = torch.finfo(torch.float32).eps if eps is None else number(eps)
    fits = is_plain(result, input.graph) and x.ndim > 1 and x.is_floating_point() and x.itemsize in (2, 4)
    is_of_rows = isinstance(normalized_shape, list | tuple) and len(normalized_shape) == 1
    return (
        fits
        and is_of_rows
        and result.is_contiguous()
        and result.numel()
        and eps
        and (rms_norm, input, weight, eps, result.dtype)
    )
