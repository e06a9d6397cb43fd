"""The tensors that a forward pass only saves. They stay in its arena, which is lent for as long as any is in use."""

import sys
import weakref
from collections.abc import Mapping

import torch

from ... import private
from ..addresses import borrowed, end_of, retyped

lent_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

_ALIGNMENT = 512  # the allocator's, which Inductor takes for that of any storage


class Lender:
    """Makes tensors like these, on one storage that does not own their memory. They are by their outputs' places."""

    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        self.places, self._device = list(tensors), next(iter(tensors.values())).device
        self._start = min(each.data_ptr() for each in tensors.values()) // _ALIGNMENT * _ALIGNMENT
        self._nbytes = max(map(end_of, tensors.values())) - self._start
        self._layouts = [
            (each.dtype, tuple(each.shape), each.stride(), (each.data_ptr() - self._start) // each.itemsize)
            for each in tensors.values()
        ]
        self._spare: list[torch.Tensor] = []

    def lend(self) -> list[torch.Tensor]:
        spare, self._spare = self._spare, []
        return spare or self._new()

    def _new(self) -> list[torch.Tensor]:
        memory, view = borrowed(self._start, self._nbytes, torch.uint8, self._device), private.replaying().view
        lent_storages.add(memory.untyped_storage())
        bases = {dtype: retyped(memory, dtype) for dtype in {dtype for dtype, *_ in self._layouts}}
        return [view(bases[dtype], shape, strides, offset) for dtype, shape, strides, offset in self._layouts]

    def take_back(self, tensors: list[torch.Tensor]) -> bool:
        """Keep what `lend` gave for its next call, if only this list reaches that memory. Making them is slow."""
        is_unused = (
            private.storage_users(tensors[0].untyped_storage()) == len(tensors)
            and max(map(private.tensor_users, tensors)) == 1
            and max(map(sys.getrefcount, tensors)) == _IN_ONE_LIST
        )
        if is_unused:
            self._spare = tensors
        return is_unused


_IN_ONE_LIST = max(map(sys.getrefcount, [object()]))
