"""Writes each call that `accelerate` would see into a trace, and each other one into its `skipped`."""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ...errors import ArgumentError
from ...search.options import Options
from ..aten import Call, Function, describe, split
from ..eager.router import SYMBOLIC, has_symbolic_sizes, is_plain, require_freedom
from ..switches import autocast_dtype, numerics
from ..tensors import laid_out
from .traces import Trace

_FAST_PATH = "PyTorch's fast path hides it; turn that off with torch.backends.mha.set_fastpath_enabled(False)"


class Recorder:
    """A handler of intercepted calls. With a `root`, graphs are named by their modules' paths in it."""

    def __init__(self, root: torch.nn.Module | None = None) -> None:
        self.trace, self.is_paused, self._root = Trace(), False, root
        self._paths: weakref.WeakKeyDictionary[torch.nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def __call__(self, function: Function, args: Any, kwargs: Any) -> torch.Tensor:
        if self.is_paused:
            return function.original(*args, **kwargs)
        with self.paused():
            result = function.original(*args, **kwargs)
            call = described(function, args, kwargs, *_autocast_for(result), eager=True)
            if not all(map(is_plain, split(function, args, kwargs)[0])):
                call = "it has an operand that is a subclass of Tensor, or is not dense"
            elif _has_fast_path(result):
                call = _FAST_PATH
            self.record(function.name, call)
            if isinstance(call, str):
                return result
            # The calls that follow must see the layout that the GPU would give them.
            wanted = call.graphs["forward"].outputs[0]._replace(dtype=str(result.dtype).removeprefix("torch."))
            return laid_out(result[None], wanted)[0] if call.added_dimensions else laid_out(result, wanted)

    def compile(self, function: Function, args: Any, kwargs: Any, traced_type: type | None) -> torch.Tensor:
        """Record a call that is being compiled for another backend than ours, once, when its strides are final."""
        first = split(function, args, kwargs)[0][0]
        if is_plain(first):  # the backend runs Dynamo's graph as it is
            return self(function, args, kwargs)
        if type(first) is traced_type and not self.is_paused:
            call = described(function, args, kwargs, *_autocast_for(first))
            if isinstance(call, str) or not set(call.graphs.values()) <= set(self.trace.graphs.values()):
                self.record(function.name, call)
        with self.paused():
            return function.original(*args, **kwargs)

    def record(self, function: str, call: Call | str) -> None:
        """Add the call's graphs, or the reason why it has none."""
        if isinstance(call, str):
            return self.trace._skip(self.place(), function, call)
        for name, graph in call.graphs.items():
            self.trace._add(self.place(), name, graph, numerics().restrict(Options(), graph))

    def place(self) -> str:
        """The path of the module that is running. With no root, it starts at the class of the outermost one."""
        if not (modules := _running_modules()):
            return "call"
        root = modules[-1] if self._root is None else self._root
        if root not in self._paths:
            prefix = type(root).__name__ if self._root is None else ""
            self._paths[root] = {id(module): path for path, module in root.named_modules(prefix=prefix)}
        paths = self._paths[root]
        return next((paths[id(module)] for module in modules if id(module) in paths), "") or type(root).__name__


def described(
    function: Function, args: Any, kwargs: Any, autocast: torch.dtype | None, casts: bool, eager: bool = False
) -> Call | str:
    """The call as `accelerate` would take it on a GPU, or the reason why it would not."""
    operands, settings = split(function, args, kwargs)
    if has_symbolic_sizes(tensor for tensor in operands if not tensor.is_nested):
        return SYMBOLIC
    try:
        require_freedom(call := describe(function, operands, settings, autocast, casts), eager)
    except ArgumentError as error:
        return str(error)
    return call


def _autocast_for(tensor: torch.Tensor) -> tuple[torch.dtype | None, bool]:
    """The dtype of the autocast that stands for CUDA's, and whether the tensor really follows that one."""
    own = tensor.device.type
    kinds = ["cuda", "cpu"] if own == "meta" else [own, "cuda"]  # a meta tensor follows none
    kind = next(filter(torch.is_autocast_enabled, kinds), "cuda")
    return autocast_dtype(kind), kind == own


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _running_modules() -> list[torch.nn.Module]:
    """The modules whose methods are running, innermost first. Hooks would see no method but `forward`."""
    owners = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    return [owner for owner in owners if isinstance(owner, torch.nn.Module)]


def _has_fast_path(result: torch.Tensor) -> bool:
    """Whether this is nn.MultiheadAttention's call, which only a recording keeps from its fused operator."""
    frame = next((each for each in _frames() if each.f_code is torch.nn.MultiheadAttention.forward.__code__), None)
    if not frame or not torch.backends.mha.get_fastpath_enabled() or _autocast_for(result)[0] or result.requires_grad:
        return False
    # It gives the first reason against its fast path, and the recording's mode is among the last.
    return "has_torch_function" in str(frame.f_locals.get("why_not_fast_path"))
