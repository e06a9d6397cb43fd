"""Both passes of the norms in PyTorch's operators, in float32. With no `groups`, it is a batch norm."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _grouped(x: Tensor, groups: int) -> tuple[Tensor, list[int]]:
    """x with a dimension for the groups, and the dimensions over which a group lies."""
    grouped = x.float().unflatten(1, (groups or x.shape[1], -1))
    return grouped, [*[0] * (not groups), *range(2, grouped.ndim)]


def _spread(values: Tensor, like: Tensor) -> Tensor:
    """Values for each channel or group, perhaps of each sample, ready to be broadcast."""
    return values.float()[(..., *[None] * (like.ndim - 2))]


def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, *given: Tensor
) -> list[Tensor]:
    """The result, the means, and the inverse deviations. The last two may be `given`."""
    mean, rstd = given or statistics(x, groups, eps)
    return [affine(standardized(x, mean, rstd, groups), weight, bias), mean, rstd]


def statistics(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(*_grouped(x, groups), correction=0)
    return mean, torch.rsqrt(variance + eps)


def standardized(x: Tensor, mean: Tensor, rstd: Tensor, groups: int) -> Tensor:
    grouped, _ = _grouped(x, groups)
    return ((grouped - _spread(mean, grouped)) * _spread(rstd, grouped)).flatten(1, 2)


def affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return normal if weight is None or bias is None else normal * _spread(weight, normal) + _spread(bias, normal)


def gradients(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, groups: int, *given: Tensor
) -> list[Tensor]:
    """Those of x, of the weight and of the bias. A batch norm's last two may be `given`."""
    normal, pixels = standardized(x, mean, rstd, groups), [*[0] * (not groups), *range(2, x.ndim)]
    sums = given or [(dy * normal).sum(pixels), dy.sum(pixels)]
    weight = rstd.new_ones(x.shape[1]) if weight is None else weight.float()
    channels, size = x.shape[1] // rstd.shape[-1], x.numel() // rstd.numel()

    def by_channel(values: Tensor) -> Tensor:
        return values[..., None].expand(*values.shape, channels).flatten(-2)

    slope, shift = (by_channel((each * weight).unflatten(-1, (-1, channels)).sum(-1) * rstd / size) for each in sums)
    dx = dy * _spread(by_channel(rstd) * weight, x) - normal * _spread(slope, x) - _spread(shift, x)
    return [dx, *(each.sum(0) if groups else each for each in sums)]


def _standardized_rows(x: Tensor, rms: bool, eps: float) -> tuple[Tensor, Tensor]:
    centred = x.float() if rms else x.float() - x.float().mean(-1, keepdim=True)
    rstd = torch.rsqrt((centred * centred).mean(-1, keepdim=True) + eps)
    return centred * rstd, rstd


def normalized_rows(x: Tensor, weights: Sequence[Tensor], rms: bool, eps: float) -> Tensor:
    """A layer norm or an RMS norm, with any weight and then any bias."""
    y = _standardized_rows(x, rms, eps)[0]
    for apply, term in zip((torch.mul, torch.add), weights):
        y = apply(y, term.float())
    return y


def gradients_of_rows(dy: Tensor, x: Tensor, weight: Tensor | None, rms: bool, eps: float) -> list[Tensor]:
    """Those of x, of the weight and of the bias."""
    (normal, rstd), dy = _standardized_rows(x, rms, eps), dy.float()
    weighted, rows = dy if weight is None else dy * weight.float(), list(range(x.ndim - 1))
    dx = weighted - normal * (weighted * normal).mean(-1, keepdim=True)
    return [(dx if rms else dx - weighted.mean(-1, keepdim=True)) * rstd, (dy * normal).sum(rows), dy.sum(rows)]
