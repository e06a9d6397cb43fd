"""Caches the route of each call signature, and decides which functions a forward needs intercepted."""

import copy
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import call as call_it
from typing import Any, NamedTuple

import torch

from .. import private
from ..aten import FUNCTIONS, Function, split
from ..switches import getters
from .routes import Route

_FIRST_LOOKS, _LONGEST_GAP = 8, 64
_DEEPEST_ARGUMENT, _MOST_ITEMS = 4, 64

Passes = tuple[tuple[str, str, str], ...]  # for each: what it computes, where it runs, and why


def _guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """The check that guards compiled code: type, device, dtype, shape, strides, requires_grad and dispatch keys."""
    if len(set(map(id, tensors))) == len(tensors):
        return private.modes().TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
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
        self.calls = 0
        # A call that is spelt the same needs no parsing, if its operands come by position.
        self.operands, self.spelling = len(operands), None
        if len(args) >= len(operands):
            self.spelling = copy.deepcopy((function.name, len(args), args[len(operands) :], kwargs))


def _on_plans(signatures: list[Signature]) -> list[Signature]:
    return [signature for signature in signatures if signature.apply]


class Watchlist(NamedTuple):
    """The functions to intercept in one forward, the calls that they should get, and the forward's other calls."""

    functions: Collection[str]
    expected: list[Signature]
    unseen: list[Signature]


class Schedule:
    """What to intercept in a module's next forward on like inputs.

    Intercepting costs up to a tenth of the host's time. So while the calls on plans stay the same, only their functions
    are intercepted, and the others are looked at ever more seldom.
    """

    def __init__(self) -> None:
        self._repeats = 0  # forwards in a row with the same calls on plans
        self._learn([])

    def _learn(self, signatures: list[Signature]) -> None:
        useful = {signature.name for signature in _on_plans(signatures)}
        self._look = Watchlist(FUNCTIONS, signatures, [])
        self._glance = Watchlist(
            useful, *([k for k in signatures if (k.name in useful) is inside] for inside in (True, False))
        )

    def next_watch(self, in_full: bool) -> Watchlist:
        repeats = self._repeats
        due = repeats < _FIRST_LOOKS or not repeats & (repeats - 1) or not repeats % _LONGEST_GAP
        return self._look if due or in_full else self._glance

    def note(self, watch: Watchlist, seen: list[Signature]) -> None:
        for signature in watch.unseen:
            signature.calls += 1
        self._repeats += 1
        if seen != watch.expected:
            if _on_plans(seen) != _on_plans(watch.expected):  # others may change every time, as a decoder's keys do
                self._repeats = 0
            if not watch.unseen:
                self._learn(seen)


def shapes_in(values: Iterable[Any], depth: int = 0) -> list[Any]:
    """The shape and dtype of each tensor among a forward's arguments, in lists, mappings and data classes too."""
    found: list[Any] = []
    for value in itertools.islice(values, _MOST_ITEMS):
        if isinstance(value, torch.Tensor):
            found.append(None if value.is_nested else (value.shape, value.dtype))
        elif depth == _DEEPEST_ARGUMENT:
            continue
        elif isinstance(value, list | tuple):
            found += shapes_in(value, depth + 1)
        elif isinstance(value, Mapping):
            found += shapes_in(value.values(), depth + 1)
        elif hasattr(type(value), "__dataclass_fields__"):
            found += shapes_in([getattr(value, name, None) for name in value.__dataclass_fields__], depth + 1)
    return found
