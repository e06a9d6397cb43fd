"""The launch that merges partial sums into a norm's statistics."""

import struct

from ..kernel import Kernel
from ..tensor import Tensor, packed
from ..triton_kernel import Wide, triton_kernel


def partial_sums(groups: int, parts: int) -> Tensor:
    """The temporary with a pair of sums for each part of each group."""
    return packed("sums'", (groups, parts, 2), "float64")


def numbers(size: int, eps: float) -> tuple[int, int]:
    """The bits of 1 / a group's size and of epsilon, since a kernel's arguments are integers."""
    share, eps_bits = struct.unpack("<qi", struct.pack("<df", 1 / size, eps))
    return Wide(share), eps_bits


def statistics_kernel(sums: Tensor, statistics: tuple[Tensor, ...], size: int, eps: float) -> Kernel:
    arguments = {"sums": sums, "statistics": statistics, "parts": sums.shape[1], "numbers": numbers(size, eps)}
    return triton_kernel("group_norm:norm_statistics", sums.shape[0], arguments, warps=1)
