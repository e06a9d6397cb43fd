"""Where tensors lie in memory, and tensors on memory that is only known by its address."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import private
from ..tensors import order_of


def span(tensor: torch.Tensor) -> int:
    """The elements from a tensor's first to its last."""
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def end_of(tensor: torch.Tensor) -> int:
    """The address after its last element."""
    return tensor.data_ptr() + span(tensor) * tensor.itemsize


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements lie side by side, in any order of its axes."""
    return tensor.permute(order_of(tensor.stride())).is_contiguous()


def borrowed(address: int, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A vector on memory that it does not own."""
    storage = private.compiler().borrowed_storage(address, device, count * dtype.itemsize)
    with torch.inference_mode(False):  # or only calls in that mode could write to it
        return torch.empty(0, dtype=dtype, device=device).set_(storage)


def retyped(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor of another dtype that starts where this one does, or just before."""
    offset = tensor.storage_offset() * tensor.itemsize // dtype.itemsize
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, (0,), (1,))


def _are_at(inputs: list[Any], by_place: list[int], places: list[int]) -> bool:
    return all(inputs[place].data_ptr() == by_place[place] for place in places)


class Addresses:
    """The addresses of the tensors at some places among a call's inputs."""

    def __init__(self, places: Sequence[int]) -> None:
        self._places, self._are_at = list(places), getattr(private.addresses(), "are_at", _are_at)
        self._last: tuple[list[int], tuple[int, ...]] | None = None

    def of(self, inputs: list[Any]) -> tuple[int, ...]:
        """The same tuple as last time if none has moved, which a dict then compares by its identity."""
        last = self._last
        if not (last and self._are_at(inputs, last[0], self._places)):
            by_place = [0] * len(inputs)
            for place in self._places:
                by_place[place] = inputs[place].data_ptr()
            self._last = last = by_place, tuple(by_place[place] for place in self._places)
        return last[1]
