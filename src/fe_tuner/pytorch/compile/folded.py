"""Keeps what has been computed from constant weights, for as long as the weights and the compiled code both live.

It watches the weights' storages, since `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...gpu.runtime.calls import PreparedFilter
from .. import private
from ..aten import is_plain
from ..switches import no_autocast
from .addresses import Addresses, borrowed, span

_ADDRESS = torch.Tensor.data_ptr
_all: weakref.WeakSet["Folded"] = weakref.WeakSet()
# A model is compiled again for a new size, and should not get a second copy of its weights for that.
_by_origin: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()


class _ConstantAddresses(dict[int, dict[str, PreparedFilter]]):
    """Maps the address of each living constant to the filters that plans have prepared from it."""

    def __init__(self) -> None:
        super().__init__()
        self._holders: Counter[int] = Counter()  # each compilation of a model has its own alias of a weight
        self.deaths = 0  # how many constants that had prepared filters have gone

    def add(self, tensor: torch.Tensor) -> None:
        address = tensor.data_ptr()
        self._holders[address] += 1
        self.setdefault(address, {})
        weakref.finalize(tensor, self._release, address).atexit = False

    def _release(self, address: int) -> None:
        self._holders[address] -= 1
        if not self._holders[address]:
            del self._holders[address]
            self.deaths += bool(self.pop(address))


constant_addresses = _ConstantAddresses()


class Constant(NamedTuple):
    formula: str  # a digest of the steps that compute it
    weights: tuple[int, ...]  # the places of those that the steps read
    strides: tuple[int, ...]


class Folding(NamedTuple):
    """How to compute some constants. `source` defines `forward(self, *weights)`, as FX writes it."""

    source: str
    constants: tuple[Constant, ...]


class _Made(NamedTuple):
    """The constants of one model, and the state of its weights when they were computed."""

    constants: list[torch.Tensor]
    identities: list[Hashable]
    counted: list[int]  # the places of those with a version, which one that was made in inference mode lacks
    versions: list[int] | None  # None if the constants are known to be stale
    storages: list[Any]  # weak references


class Folded:
    """Computes a folding once for each model, and again when PyTorch has counted a change to one of its weights."""

    def __init__(self, folding: Folding, places: Sequence[int]) -> None:
        """`places` are those of the weights among a call's inputs."""
        self._places, self._addresses = places, Addresses(places)
        names = fx.Graph().python_code("self").globals
        exec(folding.source, names)
        self._forward, self._constants = names["forward"], folding.constants
        self.made: dict[tuple[int, ...], _Made] = {}
        _all.add(self)
        _follow_optimizers()

    def of(self, inputs: list[Any]) -> list[torch.Tensor]:
        known, at = self.made.get(self._addresses.of(inputs)), inputs.__getitem__
        if known and [*map(private.version, map(at, known.counted))] == known.versions:
            return known.constants
        return self.fold([*map(at, self._places)])

    def fold(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        """Compute the constants. Any that exist are overwritten, since a CUDA graph may hold their addresses."""
        addresses, has_version = tuple(map(_ADDRESS, weights)), [not weight.is_inference() for weight in weights]
        versions = [*map(private.version, compress(weights, has_version))]
        gpu = next((weight.device for weight in weights if weight.is_cuda), None)
        with torch.inference_mode(False), torch.no_grad(), no_autocast(gpu or torch.device("cpu")):
            results = self._forward(None, *(weight.detach() for weight in weights))
            made = [_with_strides(result, constant.strides) for result, constant in zip(results, self._constants)]
            if any(tensor.is_cuda for tensor in made) and torch.cuda.is_current_stream_capturing():
                return made  # they are filled only when the caller's graph runs
            storages = [weight.untyped_storage() for weight in weights]
            theirs = {storage.data_ptr() for storage in storages}
            for place, (tensor, constant) in enumerate(zip(made, self._constants)):
                origin = constant.formula, constant.strides, *(addresses[each] for each in constant.weights)
                is_a_view = tensor.untyped_storage().data_ptr() in theirs
                made[place] = _borrowed(tensor) if is_a_view else _shared(tensor, origin)
        _publish(made)
        forget = functools.partial(_forget, weakref.ref(self), addresses)
        watched = [weakref.ref(storage, forget) for storage in storages]
        counted = list(compress(self._places, has_version))
        self.made[addresses] = _Made(made, list(map(_identity, weights)), counted, versions, watched)
        return made


def fold_again(weights: Iterable[torch.Tensor]) -> None:
    """Compute all constants of these weights again. Those that need other weights too wait for their next call."""
    given = {_identity(weight): weight for weight in weights if is_plain(weight)}
    _mark_stale(given.values())
    for folded in list(_all):
        for known in list(folded.made.values()):
            if all(identity in given for identity in known.identities):
                folded.fold([given[identity] for identity in known.identities])


def _mark_stale(weights: Iterable[torch.Tensor]) -> None:
    kept = [(each.made, key, known) for each in list(_all) for key, known in list(each.made.items())]
    addresses = set(map(_ADDRESS, filter(is_plain, weights))) if kept else set()
    for made, key, known in kept:
        if not addresses.isdisjoint(key):
            made[key] = known._replace(versions=None)


@functools.cache
def _follow_optimizers() -> None:
    """PyTorch does not count the changes that a fused optimizer makes."""

    def after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        _mark_stale(weight for group in optimizer.param_groups for weight in group["params"])

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))


def forget_constants() -> None:
    for folded in list(_all):
        folded.made.clear()


def _identity(weight: torch.Tensor) -> Hashable:
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


def _forget(owner: "weakref.ref[Folded]", addresses: tuple[int, ...], storage: object) -> None:
    if folded := owner():
        folded.made.pop(addresses, None)


def _publish(constants: list[torch.Tensor]) -> None:
    """Let plans keep filters that they prepare from these constants, and prepare those that they have again."""
    for tensor in constants:
        constant_addresses.add(tensor)
        for prepared in list(constant_addresses[tensor.data_ptr()].values()):
            with torch.cuda.device_of(tensor):
                prepared.prepare(torch.cuda.current_stream().cuda_stream if tensor.is_cuda else 0)
    for device in {tensor.device for tensor in constants if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # other streams may use them


def _with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A new Tensor object with these strides and an aligned address. The data is copied only if it must be."""
    if tensor.stride() == strides and not tensor.data_ptr() % 16:
        return tensor.detach()
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _borrowed(view: torch.Tensor) -> torch.Tensor:
    """A view of a weight that does not keep its memory alive. It is used only in calls that are given that weight."""
    return borrowed(view.data_ptr(), span(view), view.dtype, view.device).as_strided(view.shape, view.stride())


def _shared(tensor: torch.Tensor, origin: Hashable) -> torch.Tensor:
    """The one tensor that is kept for this formula of these weights, with the values of `tensor`."""
    kept = _by_origin.setdefault((origin, tensor.device), tensor)
    if kept is not tensor:
        once = tuple(slice(None) if stride else slice(1) for stride in kept.stride())  # it may be expanded
        kept[once].copy_(tensor[once])
    return kept
