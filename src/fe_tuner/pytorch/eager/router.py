"""Sends each call of a model to its route, or to PyTorch."""

import itertools
import logging
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from operator import call as call_it
from typing import Any, ClassVar

import torch

from .. import private
from ..aten import SYMBOLIC, Call, Function, describe, has_symbolic_sizes, is_nvidia_gpu, is_plain, split
from ..choose import Choice, Chooser, pays_for_autograd
from ..op import warn_of_low_memory
from ..switches import autocast_dtype, is_capturing, is_watched
from .interception import intercepted
from .routes import Route, add_layers
from .signatures import Passes, Signature

log = logging.getLogger("fe_tuner")

_MOST_SIGNATURES = 4096
_SAVES_TOO_LITTLE = "the plan saves less than autograd in Python costs, except in a CUDA graph or compiled"


class Router:
    """Routes the calls of an accelerated model, or of the backend, and keeps their rows for `summary`."""

    by_name: ClassVar[weakref.WeakValueDictionary[str, "Router"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, chooser: Chooser, name: str = "", at_run_time: Chooser | None = None) -> None:
        """`at_run_time` chooses for calls that are being run, and not compiled."""
        self._chooser, self._at_run_time, self._lock = chooser, at_run_time or chooser, threading.Lock()
        self._signatures: dict[Hashable, tuple[Signature, ...]] = {}
        self._compiled: dict[Passes, None] = {}
        self.regions: dict[str, tuple[bool, str]] = {}  # whether each compiled one is replayed, and why
        self._watched: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.listener: Callable[[Call | None, dict[str, str], Passes], None] | None = None  # of compiled calls
        self.name = name or str(next(self._numbers))  # a string, since Dynamo could make a number symbolic
        self.by_name[self.name] = self

    def counts(self) -> list[tuple[Passes, int]]:
        """Each signature's passes, and how often it was called. Calls from compiled code are not counted."""
        with self._lock:
            eager = [(each.passes, each.calls) for signatures in self._signatures.values() for each in signatures]
            return eager + [(passes, 0) for passes in self._compiled]

    def note(self, passes: Passes) -> None:
        """Add the passes of a compiled call to the summary."""
        with self._lock:
            self._compiled[passes] = None

    def note_region(self, name: str, is_replayed: bool, reason: str) -> None:
        self.regions[name] = is_replayed, reason

    def watch(self, modules: Iterable[torch.nn.Module]) -> None:
        """Remember that the backend has compiled these modules, so that `summary` finds this router."""
        self._watched.update((id(module), module) for module in modules)

    def has_compiled(self, model: torch.nn.Module) -> bool:
        return any(id(module) in self._watched for module in model.modules())

    def forward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `run`, and route the convolutions and attention that it calls."""
        seen: list[Signature] = []
        handler: Any = partial(self._handle, is_capturing(), False, [], seen)
        handler.router = self
        result = intercepted(handler, run, args, kwargs)
        if seen:
            seen[0].followers = seen[:0:-1]
        self._chooser.tally.log()
        return result

    def call(self, function: Function, args: Any, kwargs: Any) -> torch.Tensor:
        """Run one call from inside compiled code."""
        return self._handle(is_capturing(), True, [], [], function, args, kwargs)

    def _handle(
        self,
        capturing: bool,
        is_compiled: bool,
        expected: list[Signature],
        seen: list[Signature],
        function: Function,
        args: Any,
        kwargs: Any,
    ) -> torch.Tensor:
        """Run one call. This is the hot path: the first call is looked up, and predicts the forward's others."""
        signature = expected.pop() if expected else None
        if not (
            signature
            and signature.spelling == (function.name, len(args), args[signature.operands :], kwargs)
            and signature.fits(*(operands := args[: signature.operands]))
            and [*map(call_it, signature.getters)] == signature.state
        ):
            signature, operands = self._signature_of(capturing, is_compiled, function, args, kwargs)
            if signature is None:
                return function.original(*args, **kwargs)
            if not seen:
                expected += signature.followers
        signature.calls += 1
        seen.append(signature)
        if signature.apply:
            try:
                return signature.apply(*operands)
            except torch.OutOfMemoryError:
                warn_of_low_memory()
        return function.original(*args, **kwargs)

    def _signature_of(
        self, capturing: bool, is_compiled: bool, function: Function, args: Any, kwargs: Any
    ) -> tuple[Signature | None, Any]:
        """Find or make the call's signature, and return it with the operands. It is None for an unusual call."""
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
        # AOTAutograd watches the first call of its code, which must find the plan before any capture.
        if not all(map(is_plain, operands)) or (is_watched() and not is_compiled):
            return None, ()
        signature = Signature(function, args, kwargs, *self._route(function, operands, settings, eager=True)[1:])
        self._remember(key, signature)
        return signature, operands

    def compile(self, function: Function, args: Any, kwargs: Any) -> torch.Tensor:
        """Route a call that a compiler is tracing."""
        if not (dynamo := private.dynamo()) or torch.compiler.is_exporting():
            return function.original(*args, **kwargs)
        operands, settings = split(function, args, kwargs)
        if not all(is_plain(tensor, dynamo.FakeTensor, dynamo.FunctionalTensor) for tensor in operands):
            return function.original(*args, **kwargs)
        passes: Passes
        if has_symbolic_sizes(operands):
            call, route, passes = None, None, ((function.name, "PyTorch", SYMBOLIC),)
            if passes not in self._compiled:
                log.warning("%s stays with PyTorch: %s", function.name, SYMBOLIC)
        else:
            call, route, passes = self._route(function, operands, settings, eager=False)
        self.note(passes)
        self._chooser.tally.log_first_miss()
        if self.listener:
            self.listener(call, route.layer_names if route else {}, passes)
        return route.apply(*operands) if route else function.original(*args, **kwargs)

    def layers_for(self, call: Call, names: dict[str, str] | None = None) -> dict[str, str]:
        """Do for stored code what `compile` did for one of its calls. `names` are those that the code must find."""
        choices, passes = self._decide(call, eager=False)
        self.note(passes)
        self._chooser.tally.log_first_miss()
        return add_layers(call, choices, self.name, names)

    def _remember(self, key: Hashable, signature: Signature) -> None:
        with self._lock:
            self._signatures[key] = (*self._signatures.get(key, ())[-63:], signature)
            if len(self._signatures) > _MOST_SIGNATURES:
                del self._signatures[next(iter(self._signatures))]

    def takes(self, device: torch.device) -> bool:
        return is_nvidia_gpu(device)

    def _route(
        self, function: Function, operands: Any, settings: Any, eager: bool
    ) -> tuple[Call | None, Route | None, Passes]:
        """The call's graphs if it has any, its route unless PyTorch runs all of it, and its rows for the summary."""
        call: Call | str = "it is not on an NVIDIA GPU"
        if self.takes(device := operands[0].device):
            call = describe(function, operands, settings, autocast_dtype(device.type), eager=eager)
        if isinstance(call, str):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in operands)
            return None, None, ((f"{function.name}({shapes})", "PyTorch", call),)
        choices, passes = self._decide(call, eager)
        needed = any(choice.plan or choice.miss for choice in choices.values())
        return call, Route(call, choices, operands, eager, self.name) if needed else None, passes

    def _decide(self, call: Call, eager: bool) -> tuple[dict[str, Choice], Passes]:
        choices = self._choices(call, eager)
        if miss := choices["forward"].miss:
            raise miss
        passes = tuple((repr(call.graphs[n]), "plan" if c.plan else "PyTorch", c.reason) for n, c in choices.items())
        return choices, passes

    def _choices(self, call: Call, eager: bool) -> dict[str, Choice]:
        capturing = torch.cuda.is_current_stream_capturing()
        choices = (self._at_run_time if eager else self._chooser).choices(call, capturing, compiled=not eager)
        if call.needs_grad and eager and not capturing and not pays_for_autograd(choices.values()):
            return {name: Choice(None, _SAVES_TOO_LITTLE) if c.plan else c for name, c in choices.items()}
        return choices


def router_of(method: object) -> Router | None:
    """The router of a method that `accelerate` has put in place. None for anything else."""
    return getattr(method, "router", None) if isinstance(method, types.MethodType) else None
