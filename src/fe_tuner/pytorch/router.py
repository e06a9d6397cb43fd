"""Chooses between a stored plan and PyTorch for each kind of call, and remembers the choice."""

import itertools
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch._subclasses.fake_tensor import is_fake

from ..cache import Store
from ..cache.choose import Miss
from ..errors import ArgumentError, CacheMiss, NoPlanError
from ..gpu.device import open_device
from ..gpu.planner import Failure
from ..ops import Graph
from ..search.options import Options
from ..search.search import NONE_IS_RIGHT
from ..subjects import GraphSubject
from .calls import Call, Function, describe
from .comparing import comparison
from .keys import hashable
from .routes import Choice, Route
from .switches import Switches, switches

ON_MISS = {name: name for name in ("pytorch", "tune", "error")}

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MOST_KINDS = 4096
# PyTorch's time over the plan's, from which the plan is taken. A convolution's plan wins a tie: it costs the host
# less, and spares cudnn.benchmark's search. PyTorch's attention starts as quickly as ours.
_CONVOLUTION_BAR, _ATTENTION_BAR = 0.98, 1.03


@dataclass
class Kind:
    """Calls that have the same arguments, but for their tensors' contents."""

    route: Route | None
    passes: list[tuple[str, Choice]]  # each in words
    calls: int = 0


class Router:
    by_name: ClassVar[weakref.WeakValueDictionary[str, "Router"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, options: Options, store: Store, on_miss: str) -> None:
        self._options, self._store, self._on_miss = options, store, on_miss
        self.kinds: dict[Hashable, Kind] = {}
        self._lock = threading.Lock()
        self.name = str(next(self._numbers))  # for compiled code, in which a number could become symbolic
        self.by_name[self.name] = self

    def __call__(self, function: Function, args: Any, kwargs: Any, run: Any = None) -> torch.Tensor:
        """`run` takes a route and the operands, where the route is not to be applied at once."""
        try:
            key, operands = function.key(*args, **kwargs)
            try:
                kind = self.kinds.get((function.name, key))
            except TypeError:
                kind = self.kinds.get((function.name, key := hashable(key)))
        except (AttributeError, TypeError, RuntimeError):  # a wrong call, a symbolic size, or a tensor with no strides
            return function.original(*args, **kwargs)
        if kind is None:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # choosing would break it
                return function.original(*args, **kwargs)
            plain = all(type(tensor) in _PLAIN_TENSORS or (run and is_fake(tensor)) for tensor in operands)
            kind = self._remember((function.name, key), self._kind(function, args, kwargs, operands, plain))
        kind.calls += 1
        if kind.route is None:
            return function.original(*args, **kwargs)
        return run(kind.route, operands) if run else kind.route.apply(*operands)

    def _remember(self, key: Hashable, kind: Kind) -> Kind:
        with self._lock:
            if len(self.kinds) >= _MOST_KINDS:  # those with no plan go first
                del self.kinds[next((old for old, k in self.kinds.items() if not k.route), next(iter(self.kinds)))]
            return self.kinds.setdefault(key, kind)

    def _kind(self, function: Function, args: Any, kwargs: Any, operands: Any, plain: bool) -> Kind:
        settings = Switches(*switches())
        try:
            call = describe(function, args, kwargs, settings)
            _require_freedom(call, settings, plain)
        except ArgumentError as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in operands)
            return Kind(None, [(f"{function.name}({shapes})", Choice(None, str(error)))])
        groups = [call.graphs] if function.op == "sdpa" else [{name: graph} for name, graph in call.graphs.items()]
        choices: dict[str, Choice] = {}
        for group in groups:
            choices |= zip(group, self._choose(list(group.values()), call.device.index, settings))
        if miss := choices["forward"].miss:
            raise miss
        passes = [(repr(call.graphs[name]), choice) for name, choice in choices.items()]
        needed = any(choice.plan or choice.miss for choice in choices.values())
        return Kind(Route(call, choices, operands) if needed else None, passes)

    def _choose(self, graphs: list[Graph], ordinal: int, settings: Switches) -> list[Choice]:
        """All of them get a plan, or none: one side's backward pass cannot follow the other's attention."""

        def none(reason: str, miss: CacheMiss | None = None) -> list[Choice]:
            return [Choice(None, reason, miss)] * len(graphs)

        if self._on_miss == "pytorch" and not all(self._store.paths(graph.key) for graph in graphs):
            return none("no stored plan")  # at once, since shapes may change with every call
        device = open_device(ordinal)
        device.start_cublas()
        subjects = [GraphSubject(g, settings.restrict(self._options, g), device, self._store, "error") for g in graphs]
        entries = []
        try:
            for subject in subjects:
                entry = subject.entry()
                if isinstance(entry, Miss) and self._on_miss == "tune":
                    entry = subject.searched().entry
                if isinstance(entry, Miss):
                    miss = CacheMiss(f"no stored plan for {subject.label}: {entry.reason}")
                    return none(f"no stored plan: {entry.reason}", miss if self._on_miss == "error" else None)
                if caveat := next((text for text in entry.result.caveats if text.startswith(NONE_IS_RIGHT)), None):
                    return none(caveat)
                entries.append(entry)
            _, plan_us, peer_us = zip(*map(comparison, subjects, entries))
        except (NoPlanError, Failure, torch.OutOfMemoryError) as error:
            return none(" ".join(str(error).split()))
        reasons = [f"{ours:.1f} us, and {theirs:.1f} in PyTorch" for ours, theirs in zip(plan_us, peer_us)]
        if sum(peer_us) < sum(plan_us) * (_ATTENTION_BAR if graphs[0].op == "sdpa" else _CONVOLUTION_BAR):
            return [Choice(None, f"the plan takes {reason}") for reason in reasons]
        plans = [subject.stored(entry) for subject, entry in zip(subjects, entries)]
        if failed := next((plan for plan in plans if isinstance(plan, Miss)), None):
            return none(failed.reason)
        return [Choice(plan, reason) for plan, reason in zip(plans, reasons) if not isinstance(plan, Miss)]


def _require_freedom(call: Call, settings: Switches, plain: bool) -> None:
    forward = call.graphs["forward"]
    faults = {
        "it is not on an NVIDIA GPU": call.device.type != "cuda" or not torch.version.cuda,
        "it has a subclass of Tensor": not plain,
        "it runs under a function transform or a checkpoint": settings.transformed,
        "cuDNN is switched off for it": not (settings.cudnn_attention if forward.op == "sdpa" else settings.cudnn),
        "dropout must follow PyTorch's own random numbers": forward.arguments.get("dropout"),
    }
    if fault := next((reason for reason, applies in faults.items() if applies), None):
        raise ArgumentError(fault)
