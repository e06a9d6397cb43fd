"""Gives PyTorch's tensors the shape, dtype and strides that a graph takes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..ops.tensor import Tensor


def empty(wanted: Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(wanted.shape, wanted.strides, dtype=getattr(torch, wanted.dtype), device=device)


def fits(tensor: torch.Tensor, wanted: Tensor) -> bool:
    same_kind = tensor.shape == wanted.shape and tensor.dtype == getattr(torch, wanted.dtype)
    return same_kind and wanted.has_strides(tensor.stride())


def copied(tensor: torch.Tensor, wanted: Tensor) -> torch.Tensor:
    return empty(wanted, tensor.device).copy_(tensor)


def laid_out(tensor: torch.Tensor, wanted: Tensor) -> torch.Tensor:
    strides = tensor.stride()
    return tensor if strides == wanted.strides or wanted.has_strides(strides) else copied(tensor, wanted)


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor or a copy, with exactly these strides, also where a size is 1."""
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor or a copy, with no gaps and with its dimensions in this order, from the outermost in memory."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def fitted(tensor: torch.Tensor, wanted: Tensor) -> torch.Tensor:
    """The operand with the shape, dtype and strides that the graph wants. Gradients flow through the change."""
    if tensor.shape != wanted.shape:  # it lacks a batch, or repeats its rows
        tensor = tensor[(None,) * (len(wanted.shape) - tensor.ndim)][tuple(map(slice, wanted.shape))]
    return laid_out(tensor.to(dtype=getattr(torch, wanted.dtype)), wanted)


def example_size(size: Any) -> Any:
    """A size or a stride in the call that is being compiled. None if it depends on a tensor's values."""
    return size if isinstance(size, int) else size.node.hint


def order_of(strides: Sequence[Any]) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda axis: -example_size(strides[axis]))


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function in a new thread, which has no autocast, no modes, no fake tensors, and the default streams."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
