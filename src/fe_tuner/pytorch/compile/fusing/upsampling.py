"""Nearest upsampling and then a convolution, as one transposed convolution with far less arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ...op import define
from ...switches import no_autocast
from ..nodes import inlined, is_beside, unconverted, value
from ..session import Blueprint


def upsampled(x: torch.Tensor, factors: list[int]) -> torch.Tensor:
    """Nearest upsampling. It passes factors, since Inductor divides symbolic sizes inexactly and picks wrong pixels."""
    with no_autocast(x.device):
        return functional.interpolate(x, scale_factor=list(map(float, factors)))


# PyTorch takes its own operator apart before any graph holds it, so `prepare` puts this one in its place.
UPSAMPLE = define("upsample", "(Tensor x, int[] factors) -> Tensor", upsampled)


def as_transposed(blueprint: Blueprint, x: fx.Node) -> tuple[Blueprint, fx.Node, Callable[[fx.Node], fx.Node]] | None:
    """The transposed convolution, its input, and what makes its filter. None unless `x` is upsampled."""
    up, settings = unconverted(x), blueprint.settings
    if up.target is not UPSAMPLE or value(up).dtype not in (value(x).dtype, torch.float32) or blueprint.op != "conv":
        return None
    if not is_beside(up, x):
        return None
    (source, factors), (filters, channels, *taps) = up.args, settings["w"]
    if not (padding := transposed_padding(settings)):
        return None
    if value(source).dtype != value(x).dtype:
        if value(unconverted(source)).dtype != value(x).dtype:
            return None
        source = unconverted(source)
    wider = [size + factor - 1 for size, factor in zip(taps, factors)]
    settings = settings | {"w": (channels, filters, *wider), "stride": list(factors), "padding": padding}
    peer, words = (
        blueprint.peer._replace(upsampling=tuple(factors)),
        ", ".join(filter(None, ("upsampling", blueprint.words))),
    )
    arranged = functools.partial(inlined, functools.partial(spread, factors))
    return Blueprint("conv_transpose", settings, peer, words), source, arranged


def transposed_padding(settings: dict[str, Any]) -> list[tuple[int, int]] | None:
    """From a convolution's arguments. None if no transposed convolution can stand for it."""
    pairs = zip(settings["w"][2:], settings["padding"])
    padding = [(size - 1 - before, size - 1 - after) for size, (before, after) in pairs]
    is_plain = {*settings["stride"], *settings["dilation"], settings["groups"]} == {1}
    return padding if is_plain and min(map(min, padding)) >= 0 else None


def spread(factors: list[int], filter: torch.Tensor) -> torch.Tensor:
    """The transposed convolution's filter: along each axis, the sum of `factor` shifts of the flipped filter."""
    filter = filter.flip(list(range(2, filter.ndim)))
    for axis, factor in enumerate(factors, 3):
        later = [0, 0] * (filter.ndim - axis)
        shifts = [functional.pad(filter, [*later, n, factor - 1 - n]) for n in range(factor)]
        filter = functools.reduce(torch.add, shifts)
    return filter.transpose(0, 1)
