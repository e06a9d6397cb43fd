"""Caches the route of each call signature, and decides which functions a forward needs intercepted."""

import copy
from collections.abc import Callable, Collection
from operator import call as call_it
from typing import Any, NamedTuple

import torch

from ..gpu.system import torch_private
from .calls import FUNCTIONS, Function, split
from .routes import Route
from .switches import getters

_FIRST_LOOKS, _LONGEST_GAP = 8, 64
_HOST_BOUND_FORWARDS = 3
_HOST_BOUND = "the host is the bottleneck of this training step, and autograd in Python would add to it"

Passes = tuple[tuple[str, str, str], ...]  # for each: what it computes, where it runs, and why


def _guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """The check that guards compiled code: type, device, dtype, shape, strides, requires_grad and dispatch keys."""
    if len(set(map(id, tensors))) == len(tensors):
        return torch_private.modes().TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    guards = list(map(_guard, tensors))  # one for all would refuse a tensor that comes twice
    return lambda *others: all(map(call_it, guards, others))


class Signature:
    """All that decides a call's route: its function, its arguments apart from tensors' contents, and the switches."""

    def __init__(self, function: Function, args: Any, kwargs: Any, route: Route | None, passes: Passes) -> None:
        operands, settings = split(function, args, kwargs)
        self.fits, self.settings = _guard(*operands), copy.deepcopy(settings)
        self.getters = getters(function.op, operands[0].dtype)
        self.state = [getter() for getter in self.getters]
        self.name, self.apply, self.passes = function.name, route and route.apply, passes
        self.trains_on = route.call.device if route and route.call.needs_grad else None
        self.calls = self.calls_left_alone = 0
        # A call that is spelt the same needs no parsing, if its operands come by position.
        self.operands, self.spelling = len(operands), None
        if len(args) >= len(operands):
            self.spelling = copy.deepcopy((function.name, len(args), args[len(operands) :], kwargs))

    def counts(self) -> list[tuple[Passes, int]]:
        alone = tuple((graph, "PyTorch", _HOST_BOUND if side == "plan" else why) for graph, side, why in self.passes)
        return [(self.passes, self.calls)] + ([(alone, self.calls_left_alone)] if self.calls_left_alone else [])


def _on_plans(signatures: list[Signature]) -> list[Signature]:
    return [signature for signature in signatures if signature.apply]


class Watchlist(NamedTuple):
    """The functions to intercept in one forward, the calls that they should get, and the forward's other calls."""

    functions: Collection[str]
    expected: list[Signature]
    unseen: list[Signature]


class Schedule:
    """What to intercept in a module's next forward on like inputs. With `steady`, no call ever changes sides.

    Intercepting costs up to a tenth of the host's time. So while the calls on plans stay the same, only their functions
    are intercepted, and the others are looked at ever more seldom.
    """

    def __init__(self, steady: bool) -> None:
        self._steady, self._repeats, self._host_bound = steady, 0, 0  # forwards in a row
        self._learn([])

    def _learn(self, signatures: list[Signature]) -> None:
        useful = {signature.name for signature in _on_plans(signatures)}
        self._look, self._rest = Watchlist(FUNCTIONS, signatures, []), Watchlist((), [], signatures)
        self._glance = Watchlist(
            useful, *([k for k in signatures if (k.name in useful) is inside] for inside in (True, False))
        )
        self._trains_on = (
            None
            if self._steady
            else next((signature.trains_on for signature in signatures if signature.trains_on), None)
        )

    def next_watch(self, in_full: bool) -> Watchlist:
        repeats = self._repeats
        if self._host_bound >= _HOST_BOUND_FORWARDS and not in_full:
            return self._rest
        due = repeats < _FIRST_LOOKS or not repeats & (repeats - 1) or not repeats % _LONGEST_GAP
        return self._look if due or in_full else self._glance

    def note(self, watch: Watchlist, seen: list[Signature]) -> None:
        for signature in watch.unseen:
            signature.calls_left_alone += 1
        self._repeats += 1
        if seen != watch.expected:
            if _on_plans(seen) != _on_plans(watch.expected):  # others may change every time, as a decoder's keys do
                self._repeats = 0
            if not watch.unseen:
                self._learn(seen)
        if self._trains_on:  # if the GPU has caught up by a forward's end, it waits for the host
            self._host_bound = self._host_bound + 1 if torch.cuda.current_stream(self._trains_on).query() else 0
