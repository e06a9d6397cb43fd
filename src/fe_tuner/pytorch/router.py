"""Sends each call of a model to its route, or to PyTorch. A call like an earlier one must cost next to nothing."""

import copy
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from functools import partial
from operator import call as call_it
from typing import Any, ClassVar

import torch
from torch._C._dynamo.guards import TensorGuards

from ..errors import ArgumentError
from .calls import Call, Function, describe, split
from .choosing import TIE, Choice, Chooser
from .interception import intercepted, left_alone
from .routes import Route
from .switches import autocast_dtype, cudnn_switch, getters, is_transformed, is_watched

_MOST_KINDS = 4096
_IDLE_FORWARDS, _LONGEST_REST = 8, 64
_AUTOGRAD_US = 100.0  # what autograd in Python costs the host for each call, over PyTorch's own
_HIDES_THE_HOST_US = 300.0  # a call that keeps the GPU busy for so long leaves the host the time for that
_SAVES_TOO_LITTLE = "the plan saves less than autograd in Python costs, except in a CUDA graph or compiled"

Passes = tuple[tuple[str, str, str], ...]  # for each: what it computes, where it runs, and why


def _guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """The check that guards compiled code: type, device, dtype, shape, strides, requires_grad and dispatch keys."""
    if len(set(map(id, tensors))) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    guards = list(map(_guard, tensors))  # one for all would refuse a tensor that comes twice
    return lambda *others: all(map(call_it, guards, others))


class Kind:
    """Calls that differ only in their tensors' contents."""

    __slots__ = ("apply", "calls", "fits", "getters", "passes", "settings", "state")

    def __init__(self, op: str, operands: Any, settings: Any, route: Route | None, passes: Passes) -> None:
        self.fits = _guard(*operands)
        self.settings, self.getters = copy.deepcopy(settings), getters(op, operands[0].dtype)
        self.state = [getter() for getter in self.getters]
        self.apply, self.passes, self.calls = route and route.apply, passes, 0


class Router:
    by_name: ClassVar[weakref.WeakValueDictionary[str, "Router"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, chooser: Chooser) -> None:
        self._chooser, self._lock = chooser, threading.Lock()
        self._kinds: dict[Hashable, tuple[Kind, ...]] = {}
        self._idle: dict[Hashable, tuple[int, list[Kind]]] = {}  # how many forwards in a row, and their calls
        self._compiled: dict[Passes, None] = {}
        self.name = str(next(self._numbers))  # for compiled code, in which a number could become symbolic
        self.by_name[self.name] = self

    def counts(self) -> list[tuple[Passes, int]]:
        """Compiled code calls without us, and is not counted."""
        with self._lock:
            eager = [(kind.passes, kind.calls) for kinds in self._kinds.values() for kind in kinds]
            return eager + [(passes, 0) for passes in self._compiled]

    def forward(self, module: torch.nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A forward that has no use for a plan is looked at ever more seldom, since looking costs up to a tenth."""
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        inputs = [(a.shape, a.dtype) for a in (*args, *kwargs.values()) if _is_plain(a)]
        key = (id(module), module.training, torch.is_grad_enabled(), autocast_dtype("cuda"), capturing, *inputs)
        idle, seen = self._idle.get(key, (0, []))
        if idle >= _IDLE_FORWARDS and idle & (idle - 1) and idle % _LONGEST_REST:  # not at a power of two
            for kind in seen:
                kind.calls += 1
            result = left_alone(run, *args, **kwargs)
        else:
            handler: Any = partial(self._handle, capturing, seen := [])
            handler.router = self
            result = intercepted(handler, run, *args, **kwargs)
        if self._compiled or any(kind.apply for kind in seen):
            self._idle.pop(key, None)
        else:
            if len(self._idle) > _MOST_KINDS:
                self._idle.clear()
            self._idle[key] = idle + 1, seen
        return result

    def _handle(self, capturing: bool, seen: list[Kind], function: Function, args: Any, kwargs: Any) -> torch.Tensor:
        try:
            operands, settings = split(function, args, kwargs)
            key = (function.name, len(operands), operands[0].numel(), operands[1].numel(), capturing)
            for kind in self._kinds.get(key, ()):
                if kind.fits(*operands) and kind.settings == settings and [*map(call_it, kind.getters)] == kind.state:
                    break
            else:
                kind = None
        except (AttributeError, TypeError):  # PyTorch will say what is wrong with the call
            return function.original(*args, **kwargs)
        if kind is None:
            if not all(map(_is_plain, operands)) or is_watched():
                return function.original(*args, **kwargs)
            kind = Kind(function.op, operands, settings, *self._route(function, operands, settings, eager=True))
            self._remember(key, kind)
        kind.calls += 1
        seen.append(kind)
        return kind.apply(*operands) if kind.apply else function.original(*args, **kwargs)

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
