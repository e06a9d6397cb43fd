"""Writes the graphs that a program calls into a trace, from eager code, the backend or another compiler."""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ...ops import Graph
from ...search.options import Options
from .. import private
from ..aten import Call, Function, describe, is_plain, split
from ..switches import autocast_dtype, restricted
from ..tensors import laid_out
from .traces import Trace

_FAST_PATH = "PyTorch's fast path hides it; turn that off with torch.backends.mha.set_fastpath_enabled(False)"


class Recorder:
    """Handles intercepted calls, and adds them to `trace`. Graphs are named by their modules' paths in `root`."""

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
            operands, settings = split(function, args, kwargs)
            call: Call | str
            if not all(map(is_plain, operands)):
                call = "it has an operand that is a subclass of Tensor, or is not dense"
            elif _has_fast_path(result):
                call = _FAST_PATH
            else:
                call = describe(function, operands, settings, *_autocast_for(result), eager=True)
            self.record(function.name, call)
            if isinstance(call, str) or (function.op == "sdpa" and not result.is_meta):
                return result
            # The calls that follow must see the layout that the GPU would give them.
            wanted = call.graphs["forward"].outputs[0]._replace(dtype=str(result.dtype).removeprefix("torch."))
            return laid_out(result[None], wanted)[0] if call.added_dimensions else laid_out(result, wanted)

    def compile(self, function: Function, args: Any, kwargs: Any) -> torch.Tensor:
        """Record a call that another backend than ours is compiling. It is traced several times, and counts once."""
        operands, settings = split(function, args, kwargs)
        if is_plain(operands[0]):  # that backend runs Dynamo's graph as it is
            return self(function, args, kwargs)
        # Strides are final only in AOTAutograd's trace, whose tensors have this type.
        if (dynamo := private.dynamo()) and type(operands[0]) is dynamo.FunctionalTensor and not self.is_paused:
            call = describe(function, operands, settings, *_autocast_for(operands[0]))
            if isinstance(call, str) or not set(call.graphs.values()) <= set(self.trace.graphs.values()):
                self.record(function.name, call)
        with self.paused():
            return function.original(*args, **kwargs)

    def record(self, function: str, call: Call | str) -> None:
        """Add the call's graphs, or the reason why it has none."""
        if isinstance(call, str):
            return self.trace._skip(self._place(), function, call)
        for name, graph in call.graphs.items():
            self.add(graph, Options(), name)

    def add(self, graph: Graph, options: Options, pass_name: str = "forward") -> None:
        """Count one call of the graph, under the running module's name and with PyTorch's switches."""
        self.trace._add(self._place(), pass_name, graph, restricted(options, graph))

    def _place(self) -> str:
        """The path of the module that is running. With no root, it starts at the class of the outermost one."""
        if not (modules := _running_modules()):
            return "call"
        root = modules[-1] if self._root is None else self._root
        if root not in self._paths:
            prefix = type(root).__name__ if self._root is None else ""
            self._paths[root] = {id(module): path for path, module in root.named_modules(prefix=prefix)}
        paths = self._paths[root]
        return next((paths[id(module)] for module in modules if id(module) in paths), "") or type(root).__name__


def _autocast_for(tensor: torch.Tensor) -> tuple[torch.dtype | None, bool]:
    """The dtype that CUDA's autocast would cast to, and whether autocast is casting on the tensor's own device."""
    own = tensor.device.type
    kinds = ["cuda", "cpu"] if own == "meta" else [own, "cuda"]  # a meta tensor follows none
    kind = next(filter(torch.is_autocast_enabled, kinds), "cuda")
    return autocast_dtype(kind), kind == own


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _running_modules() -> list[torch.nn.Module]:
    """The modules whose methods are running, innermost first. Hooks would find only those that run `forward`."""
    owners = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    return [owner for owner in owners if isinstance(owner, torch.nn.Module)]


def _has_fast_path(result: torch.Tensor) -> bool:
    """Whether nn.MultiheadAttention made this call, and would take its fast path instead outside a recording."""
    frame = next((each for each in _frames() if each.f_code is torch.nn.MultiheadAttention.forward.__code__), None)
    if not frame or not torch.backends.mha.get_fastpath_enabled() or _autocast_for(result)[0] or result.requires_grad:
        return False
    # That variable holds the first obstacle found, and the recording's mode is among the last to be checked.
    return "has_torch_function" in str(frame.f_locals.get("why_not_fast_path"))
