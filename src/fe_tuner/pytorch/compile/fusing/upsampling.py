"""Nearest upsampling and then a convolution, as one transposed convolution with far less arithmetic."""

import functools
from collections.abc import Callable

import torch
from torch import fx
from torch.nn import functional

from ...switches import no_autocast
from ..nodes import aten, emit, is_beside, unconverted, value
from ..session import Blueprint


def upsampled(x: torch.Tensor, factors: list[int]) -> torch.Tensor:
    """Nearest upsampling. It passes factors, since Inductor divides symbolic sizes inexactly and picks wrong pixels."""
    with no_autocast(x.device):
        return functional.interpolate(x, scale_factor=list(map(float, factors)))


# PyTorch takes its own operator apart before any graph holds it, so `prepare` puts this one in its place.
_library = torch.library.Library("fe_tuner", "FRAGMENT")
_library.define("upsample(Tensor x, int[] factors) -> Tensor")
_library.impl("upsample", upsampled, "CompositeExplicitAutograd")
torch.library.register_fake("fe_tuner::upsample", upsampled, lib=_library)
UPSAMPLE = torch.ops.fe_tuner.upsample.default


def as_transposed(blueprint: Blueprint, x: fx.Node) -> tuple[Blueprint, fx.Node, Callable[[fx.Node], fx.Node]] | None:
    """The transposed convolution, its input, and what makes its filter. None unless `x` is upsampled."""
    up, settings = unconverted(x), blueprint.settings
    if up.target is not UPSAMPLE or value(up).dtype not in (value(x).dtype, torch.float32) or blueprint.op != "conv":
        return None
    if not is_beside(up, x):
        return None
    (source, factors), (filters, channels, *taps) = up.args, settings["w"]
    padding = [(size - 1 - before, size - 1 - after) for size, (before, after) in zip(taps, settings["padding"])]
    if {*settings["stride"], *settings["dilation"], settings["groups"]} != {1} or min(map(min, padding)) < 0:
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
    return Blueprint("conv_transpose", settings, peer, words), source, functools.partial(_spread, factors)


def _spread(factors: list[int], filter: fx.Node) -> fx.Node:
    """The transposed convolution's filter: along each axis, the sum of `factor` shifts of the flipped filter."""
    rank = len(factors)
    filter = emit(torch.ops.prims.rev.default, filter, list(range(2, rank + 2)))
    for axis, factor in enumerate(factors):
        later = [0, 0] * (rank - 1 - axis)
        shifts = [emit(aten.constant_pad_nd.default, filter, [*later, n, factor - 1 - n]) for n in range(factor)]
        filter = functools.reduce(functools.partial(emit, aten.add.Tensor), shifts)
    return emit(aten.permute.default, filter, [1, 0, *range(2, rank + 2)])
