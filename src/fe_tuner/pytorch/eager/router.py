"""Sends each call of a model to its route, or to PyTorch."""

import itertools
import logging
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from operator import call as call_it
from typing import Any, ClassVar

import torch

from ...errors import ArgumentError
from ..aten import Call, Function, describe, split
from ..choose import Choice, Chooser, pays_for_autograd
from ..memory import warn_of_low_memory
from ..switches import autocast_dtype, cudnn_switch, is_checkpointed, is_transformed, is_watched, numerics
from .interception import intercepted
from .routes import Route, Run
from .signatures import Passes, Schedule, Signature, shapes_in

log = logging.getLogger("fe_tuner")

SYMBOLIC = "torch.compile has made its sizes symbolic, as it does at a second size; pass dynamic=False to keep plans"
_MOST_SIGNATURES = 4096
_SAVES_TOO_LITTLE = "the plan saves less than autograd in Python costs, except in a CUDA graph or compiled"


class Router:
    by_name: ClassVar[weakref.WeakValueDictionary[str, "Router"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, chooser: Chooser) -> None:
        self._chooser, self._lock = chooser, threading.Lock()
        self._signatures: dict[Hashable, tuple[Signature, ...]] = {}
        self._schedules: dict[Hashable, Schedule] = {}
        self._compiled: dict[Passes, None] = {}
        self._watched: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.name = str(next(self._numbers))  # for compiled code, in which a number could become symbolic
        self.by_name[self.name] = self

    def counts(self) -> list[tuple[Passes, int]]:
        """Each signature's passes, and how often it was called. Calls from compiled code are not counted."""
        with self._lock:
            eager = [(each.passes, each.calls) for signatures in self._signatures.values() for each in signatures]
            return eager + [(passes, 0) for passes in self._compiled]

    def note(self, passes: Passes) -> None:
        """Keep a choice that was made for compiled code."""
        with self._lock:
            self._compiled[passes] = None

    def watch(self, modules: Iterable[torch.nn.Module]) -> None:
        """Remember whose calls the backend compiles."""
        self._watched.update((id(module), module) for module in modules)

    def has_compiled(self, model: torch.nn.Module) -> bool:
        return any(id(module) in self._watched for module in model.modules())

    def forward(self, module: torch.nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        inputs = shapes_in((*args, *kwargs.values()))
        modes = (id(module), module.training, torch.is_grad_enabled(), autocast_dtype("cuda"), capturing, numerics())
        if (schedule := self._schedules.get(key := (*modes, getattr(run, "__code__", None), *inputs))) is None:
            if len(self._schedules) > _MOST_SIGNATURES:
                self._schedules.clear()
            schedule = self._schedules[key] = Schedule()
        # A compiled part expects the same functions each time.
        watch = schedule.next_watch(in_full=bool(self._compiled))
        seen: list[Signature] = []
        handler: Any = partial(self._handle, capturing, iter(watch.expected), seen)
        handler.router = self
        result = intercepted(handler, watch.functions, run, args, kwargs)
        schedule.note(watch, seen)
        self._chooser.tally.log()
        return result

    def _handle(
        self,
        capturing: bool,
        expected: Iterator[Signature],
        seen: list[Signature],
        function: Function,
        args: Any,
        kwargs: Any,
    ) -> torch.Tensor:
        """Run one call. This is the hot path: a forward usually makes the last one's calls, in the same order."""
        signature = next(expected, None)
        if not (
            signature
            and signature.spelling == (function.name, len(args), args[signature.operands :], kwargs)
            and signature.fits(*(operands := args[: signature.operands]))
            and [*map(call_it, signature.getters)] == signature.state
        ):
            signature, operands = self._signature_of(capturing, function, args, kwargs)
            if signature is None:
                return function.original(*args, **kwargs)
        signature.calls += 1
        seen.append(signature)
        if signature.apply:
            try:
                return signature.apply(*operands)
            except torch.OutOfMemoryError:
                warn_of_low_memory()
        return function.original(*args, **kwargs)

    def _signature_of(
        self, capturing: bool, function: Function, args: Any, kwargs: Any
    ) -> tuple[Signature | None, Any]:
        """The call's signature, known or new, and its operands. None if it must stay with PyTorch."""
        try:
            operands, settings = split(function, args, kwargs)
            key = (function.name, len(operands), operands[0].numel(), operands[1].numel(), capturing)
            for signature in self._signatures.get(key, ()):
                if (
                    signature.fits(*operands)
                    and signature.settings == settings
                    and [*map(call_it, signature.getters)] == signature.state
                ):
                    return signature, operands
        except (AttributeError, TypeError):  # PyTorch will say what is wrong with the call
            return None, ()
        if not all(map(is_plain, operands)) or is_watched():
            return None, ()
        signature = Signature(function, args, kwargs, *self._route(function, operands, settings, eager=True))
        self._remember(key, signature)
        return signature, operands

    def compile(self, function: Function, args: Any, kwargs: Any, run: Run, fakes: tuple[type, ...]) -> torch.Tensor:
        """Route a call on a compiler's tensors, whose types are `fakes`. `run` takes a route and the operands."""
        operands, settings = split(function, args, kwargs)
        if not all(is_plain(tensor, *fakes) for tensor in operands):
            return function.original(*args, **kwargs)
        if has_symbolic_sizes(operands):
            passes: Passes = ((function.name, "PyTorch", SYMBOLIC),)
            if passes not in self._compiled:
                log.warning("%s stays with PyTorch: %s", function.name, SYMBOLIC)
            self.note(passes)
            return function.original(*args, **kwargs)
        route, passes = self._route(function, operands, settings, eager=False)
        self.note(passes)
        self._chooser.tally.log_first_miss()
        return run(route, operands) if route else function.original(*args, **kwargs)

    def _remember(self, key: Hashable, signature: Signature) -> None:
        with self._lock:
            self._signatures[key] = (*self._signatures.get(key, ())[-63:], signature)
            if len(self._signatures) > _MOST_SIGNATURES:
                del self._signatures[next(iter(self._signatures))]

    def _route(self, function: Function, operands: Any, settings: Any, eager: bool) -> tuple[Route | None, Passes]:
        try:
            call = describe(function, operands, settings, autocast_dtype("cuda"))
            if call.device.type != "cuda" or not torch.version.cuda:
                raise ArgumentError("it is not on an NVIDIA GPU")
            require_freedom(call, eager)
        except ArgumentError as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in operands)
            return None, ((f"{function.name}({shapes})", "PyTorch", str(error)),)
        capturing = torch.cuda.is_current_stream_capturing()
        choices = self._chooser.choices(call, capturing, compiled=not eager)
        if miss := choices["forward"].miss:
            raise miss
        if call.needs_grad and eager and not capturing and not pays_for_autograd(choices.values()):
            choices = {name: Choice(None, _SAVES_TOO_LITTLE) if c.plan else c for name, c in choices.items()}
        passes = tuple((repr(call.graphs[n]), "plan" if c.plan else "PyTorch", c.reason) for n, c in choices.items())
        needed = any(choice.plan or choice.miss for choice in choices.values())
        return Route(call, choices, operands) if needed else None, passes


def router_of(method: object) -> Router | None:
    """The router of a method that `accelerate` has put in place. None for anything else."""
    return getattr(method, "router", None) if isinstance(method, types.MethodType) else None


def is_plain(tensor: Any, *other_types: type) -> bool:
    plain_type = type(tensor) in (torch.Tensor, torch.nn.Parameter, *other_types)
    return plain_type and tensor.layout == torch.strided and not tensor.is_nested


def has_symbolic_sizes(operands: Iterable[torch.Tensor]) -> bool:
    return any(type(size) is not int for tensor in operands for size in (*tensor.shape, *tensor.stride()))


def require_freedom(call: Call, eager: bool) -> None:
    """Raises with the reason if the call must stay with PyTorch even on a GPU."""
    faults = {
        "it runs under a function transform or a checkpoint": is_transformed() or (eager and is_checkpointed()),
        "cuDNN is switched off for it": not cudnn_switch(call.function.op)(),
        "dropout must follow PyTorch's own random numbers": call.graphs["forward"].arguments.get("dropout"),
    }
    if fault := next((reason for reason, applies in faults.items() if applies), None):
        raise ArgumentError(fault)
