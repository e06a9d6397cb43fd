"""Both passes of group norm and batch norm in PyTorch's operators, in float32. With no `groups`, it is a batch norm."""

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
