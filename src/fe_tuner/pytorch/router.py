"""Sends each call of a model to its route, or to PyTorch."""

import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from operator import call as call_it
from typing import Any, ClassVar

import torch

from ..errors import ArgumentError
from .calls import Call, Function, describe, split
from .choosing import TIE, Choice, Chooser
from .habits import Habit, Kind, Passes
from .interception import intercepted
from .routes import Route
from .switches import autocast_dtype, cudnn_switch, is_transformed, is_watched, wants_equal_bits

_MOST_KINDS = 4096
_AUTOGRAD_US = 100.0  # what autograd in Python costs the host for each call, over PyTorch's own
_HIDES_THE_HOST_US = 300.0  # a call that keeps the GPU busy for so long leaves the host the time for that
_SAVES_TOO_LITTLE = "the plan saves less than autograd in Python costs, except in a CUDA graph or compiled"


class Router:
    by_name: ClassVar[weakref.WeakValueDictionary[str, "Router"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, chooser: Chooser) -> None:
        self._chooser, self._lock = chooser, threading.Lock()
        self._kinds: dict[Hashable, tuple[Kind, ...]] = {}
        self._habits: dict[Hashable, Habit] = {}
        self._compiled: dict[Passes, None] = {}
        self.name = str(next(self._numbers))  # for compiled code, in which a number could become symbolic
        self.by_name[self.name] = self

    def counts(self) -> list[tuple[Passes, int]]:
        """Compiled code calls without us, and is not counted."""
        with self._lock:
            eager = [count for kinds in self._kinds.values() for kind in kinds for count in kind.counts()]
            return eager + [(passes, 0) for passes in self._compiled]

    def forward(self, module: torch.nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        inputs = [(a.shape, a.dtype) for a in (*args, *kwargs.values()) if _is_plain(a)]
        equal_bits = wants_equal_bits()
        modes = (id(module), module.training, torch.is_grad_enabled(), autocast_dtype("cuda"), capturing, equal_bits)
        if (habit := self._habits.get(key := (*modes, *inputs))) is None:
            if len(self._habits) > _MOST_KINDS:
                self._habits.clear()
            habit = self._habits[key] = Habit(steady=capturing or equal_bits)
        watch = habit.next_watch(in_full=bool(self._compiled))  # a compiled part expects the same functions each time
        seen: list[Kind] = []
        handler: Any = partial(self._handle, capturing, iter(watch.expected), seen)
        handler.router = self
        result = intercepted(handler, watch.functions, run, args, kwargs)
        habit.note(watch, seen)
        return result

    def _handle(
        self, capturing: bool, expected: Iterator[Kind], seen: list[Kind], function: Function, args: Any, kwargs: Any
    ) -> torch.Tensor:
        """The hot path. A forward usually makes the calls of the last one, in the same order."""
        kind = next(expected, None)
        if not (
            kind
            and kind.spelling == (function.name, len(args), args[kind.operands :], kwargs)
            and kind.fits(*(operands := args[: kind.operands]))
            and [*map(call_it, kind.getters)] == kind.state
        ):
            kind, operands = self._kind_of(capturing, function, args, kwargs)
            if kind is None:
                return function.original(*args, **kwargs)
        kind.calls += 1
        seen.append(kind)
        return kind.apply(*operands) if kind.apply else function.original(*args, **kwargs)

    def _kind_of(self, capturing: bool, function: Function, args: Any, kwargs: Any) -> tuple[Kind | None, Any]:
        """And the call's operands."""
        try:
            operands, settings = split(function, args, kwargs)
            key = (function.name, len(operands), operands[0].numel(), operands[1].numel(), capturing)
            for kind in self._kinds.get(key, ()):
                if kind.fits(*operands) and kind.settings == settings and [*map(call_it, kind.getters)] == kind.state:
                    return kind, operands
        except (AttributeError, TypeError):  # PyTorch will say what is wrong with the call
            return None, ()
        if not all(map(_is_plain, operands)) or is_watched():
            return None, ()
        kind = Kind(function, args, kwargs, *self._route(function, operands, settings, eager=True))
        self._remember(key, kind)
        return kind, operands

    def compile(self, function: Function, args: Any, kwargs: Any, run: Callable[..., torch.Tensor]) -> torch.Tensor:
        """For a compiler's stand-ins for tensors. `run` takes a route and the operands."""
        from torch._subclasses.fake_tensor import FakeTensor
        from torch._subclasses.functional_tensor import FunctionalTensor

        operands, settings = split(function, args, kwargs)
        plain = all(_is_plain(tensor, FakeTensor, FunctionalTensor) for tensor in operands)
        if not plain or any(type(size) is not int for tensor in operands for size in (*tensor.shape, *tensor.stride())):
            return function.original(*args, **kwargs)
        route, passes = self._route(function, operands, settings, eager=False)
        with self._lock:
            self._compiled[passes] = None
        return run(route, operands) if route else function.original(*args, **kwargs)

    def _remember(self, key: Hashable, kind: Kind) -> None:
        with self._lock:
            self._kinds[key] = (*self._kinds.get(key, ())[-63:], kind)
            if len(self._kinds) > _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]

    def _route(self, function: Function, operands: Any, settings: Any, eager: bool) -> tuple[Route | None, Passes]:
        try:
            call = describe(function, operands, settings, autocast_dtype("cuda"))
            _require_freedom(call)
        except ArgumentError as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in operands)
            return None, ((f"{function.name}({shapes})", "PyTorch", str(error)),)
        capturing = torch.cuda.is_current_stream_capturing()
        choices = self._chooser.choices(call, capturing, compiled=not eager)
        if miss := choices["forward"].miss:
            raise miss
        if call.needs_grad and eager and not capturing and not _pays_for_autograd(choices.values()):
            choices = {
                name: Choice(None, _SAVES_TOO_LITTLE) if choice.plan else choice for name, choice in choices.items()
            }
        passes = tuple((repr(call.graphs[n]), "plan" if c.plan else "PyTorch", c.reason) for n, c in choices.items())
        needed = any(choice.plan or choice.miss for choice in choices.values())
        return Route(call, choices, operands) if needed else None, passes


def _pays_for_autograd(choices: Collection[Choice]) -> bool:
    saved_us, busy_us = sum(choice.saved_us for choice in choices), sum(choice.time_us for choice in choices)
    hidden_gain = busy_us >= _HIDES_THE_HOST_US and busy_us + saved_us > TIE * busy_us
    return hidden_gain or saved_us > _AUTOGRAD_US or any(choice.miss for choice in choices)


def _is_plain(tensor: Any, *other_types: type) -> bool:
    plain_type = type(tensor) in (torch.Tensor, torch.nn.Parameter, *other_types)
    return plain_type and tensor.layout == torch.strided and not tensor.is_nested


def _require_freedom(call: Call) -> None:
    faults = {
        "it is not on an NVIDIA GPU": call.device.type != "cuda" or not torch.version.cuda,
        "it runs under a function transform or a checkpoint": is_transformed(),
        "cuDNN is switched off for it": not cudnn_switch(call.function.op)(),
        "dropout must follow PyTorch's own random numbers": call.graphs["forward"].arguments.get("dropout"),
    }
    if fault := next((reason for reason, applies in faults.items() if applies), None):
        raise ArgumentError(fault)
