"""Keeps what has been computed from constant weights, for as long as the weights and the compiled code both live.

It watches the weights' storages, since `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from .. import private
from ..switches import no_autocast

Addresses = tuple[int, ...]

_ADDRESS = torch.Tensor.data_ptr
_all: weakref.WeakSet["Folded"] = weakref.WeakSet()
# A model is compiled again for a new size, and should not get a second copy of its weights for that.
_by_contents: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()


class _ConstantAddresses(dict[int, dict[Any, Any]]):
    """Maps the address of each living constant to the filters that plans have prepared from it."""

    def __init__(self) -> None:
        super().__init__()
        self._holders: Counter[int] = Counter()  # each compilation of a model has its own alias of a weight

    def add(self, tensor: torch.Tensor) -> None:
        address = tensor.data_ptr()
        self._holders[address] += 1
        self.setdefault(address, {})
        weakref.finalize(tensor, self._release, address).atexit = False

    def _release(self, address: int) -> None:
        self._holders[address] -= 1
        if not self._holders[address]:
            del self._holders[address], self[address]


constant_addresses = _ConstantAddresses()


class Folded:
    """Caches the results of the module `folding`, with these strides, by the addresses of the weights."""

    def __init__(self, folding: fx.GraphModule, strides: Sequence[Sequence[int]]) -> None:
        self._folding, self._strides = folding, strides
        self.made: dict[Addresses, tuple[list[torch.Tensor], list[Any]]] = {}  # results, and weakrefs to storages
        _all.add(self)

    def of(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        known = self.made.get(addresses := tuple(map(_ADDRESS, weights)))
        return known[0] if known else self._make(weights, addresses)

    def _make(self, weights: list[torch.Tensor], addresses: Addresses) -> list[torch.Tensor]:
        gpu = next((weight.device for weight in weights if weight.is_cuda), None)
        with torch.inference_mode(False), torch.no_grad(), no_autocast(gpu or torch.device("cpu")):
            made = list(map(_with_strides, self._folding(*(weight.detach() for weight in weights)), self._strides))
            if any(tensor.is_cuda for tensor in made) and torch.cuda.is_current_stream_capturing():
                return made  # they are filled only when the caller's graph runs
            storages = [weight.untyped_storage() for weight in weights]
            theirs = {storage.data_ptr() for storage in storages}
            made = [_borrowed(t) if t.untyped_storage().data_ptr() in theirs else _shared(t) for t in made]
        for device in {tensor.device for tensor in made if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # other streams may use them
        for tensor in made:
            constant_addresses.add(tensor)
        forget = functools.partial(_forget, weakref.ref(self), addresses)
        self.made[addresses] = made, [weakref.ref(storage, forget) for storage in storages]
        return made


def _forget(owner: "weakref.ref[Folded]", addresses: Addresses, storage: object) -> None:
    if folded := owner():
        folded.made.pop(addresses, None)


def forget_constants() -> None:
    for folded in list(_all):
        folded.made.clear()


def _with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A new Tensor object with these strides and an aligned address. The data is copied only if it must be."""
    if tensor.stride() == strides and not tensor.data_ptr() % 16:
        return tensor.detach()
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _borrowed(view: torch.Tensor) -> torch.Tensor:
    """A view of a weight that does not keep its memory alive. It is used only in calls that are given that weight."""
    own = view.untyped_storage()
    storage = private.compiler().borrowed_storage(own.data_ptr(), view.device, own.nbytes())
    return view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    """A cached tensor with the same contents if there is one, or else this one, which is then cached."""
    bits = tensor.flatten().contiguous().view(torch.uint8)
    kept = _by_contents.setdefault(
        (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, int(bits.sum())), tensor
    )
    return kept if kept is tensor or torch.equal(kept.flatten().contiguous().view(torch.uint8), bits) else tensor
