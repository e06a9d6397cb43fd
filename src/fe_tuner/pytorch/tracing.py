"""Runs a model once, and writes its convolutions and attention down as a workload."""

import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .. import arguments
from ..errors import ArgumentError
from ..files import write_output
from ..ops import Graph
from ..search.options import Options
from ..workload.misses import graph_line
from .acceleration import require_module
from .calls import FUNCTIONS, NAMES, Function, describe, split
from .interception import intercepted
from .stand_ins import find_names
from .switches import autocast_dtype, numerics
from .tensors import laid_out

log = logging.getLogger("fe_tuner")


class Skipped(NamedTuple):
    module: str
    function: str
    reason: str


class Trace:
    """The `graphs` of a model and their `counts`, by name. `skipped` has the calls that no graph can express."""

    def __init__(self) -> None:
        self.graphs: dict[str, Graph] = {}
        self.counts: Counter[str] = Counter()
        self.skipped: list[Skipped] = []
        self._names: dict[tuple[Graph, Options], str] = {}

    def _add(self, module: str, pass_name: str, graph: Graph, options: Options) -> None:
        if (graph, options) not in self._names:
            suffix = "" if pass_name == "forward" else f"[pass={pass_name}]"
            names = (f"{module}/{n}{suffix}" if n > 1 else module + suffix for n in range(1, len(self.graphs) + 2))
            name = self._names[graph, options] = next(name for name in names if name not in self.graphs)
            self.graphs[name] = graph
        self.counts[self._names[graph, options]] += 1

    def __repr__(self) -> str:
        """The workload file."""
        lines = ["# Traced from a PyTorch model. Tune it with: fe-tuner tune FILE", "graphs:"]
        for (graph, options), name in self._names.items():
            lines.append(f"{graph_line(name, graph, options)}  # calls: {self.counts[name]}")
        for module, function, reason in self.skipped:
            lines.append(f"# Skipped {function} in {json.dumps(module)}: {json.dumps(reason)}")
        return "\n".join(lines) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"path must be the path of a file, not {path!r}")
        write_output(Path(path).expanduser(), repr(self).encode(), Path.is_file, f"{path} exists, and is not a file")


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Records calls: as a mode, under any name; and as a handler, also inside PyTorch's own functions."""

    def __init__(self) -> None:
        super().__init__()
        self.trace, self.modules, self._recording = Trace(), [""], False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NAMES and not self._recording:
            return self(FUNCTIONS[NAMES[func]], args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def __call__(self, function: Function, args: Any, kwargs: Any) -> torch.Tensor:
        self._recording = True
        try:
            result = function.original(*args, **kwargs)
        finally:
            self._recording = False
        # A meta tensor follows no autocast, and stands for one that follows any.
        own = result.device.type
        kinds = ["cuda", "cpu"] if own == "meta" else [own, "cuda"]
        kind = next(filter(torch.is_autocast_enabled, kinds), "cuda")
        try:
            call = describe(function, *split(function, args, kwargs), autocast_dtype(kind), casts=kind == own)
        except ArgumentError as error:
            if (skipped := Skipped(self.modules[-1], function.name, str(error))) not in self.trace.skipped:
                self.trace.skipped.append(skipped)
            return result
        for name, graph in call.graphs.items():
            self.trace._add(self.modules[-1], name, graph, numerics().restrict(Options(), graph))
        # The calls that follow must see the layout that the GPU would give them.
        wanted = call.graphs["forward"].outputs[0]._replace(dtype=str(result.dtype).removeprefix("torch."))
        return laid_out(result[None], wanted)[0] if call.added_dimensions else laid_out(result, wanted)

    @contextlib.contextmanager
    def following(self, model: torch.nn.Module) -> Iterator[None]:
        paths = {module: path or type(module).__name__ for path, module in model.named_modules()}

        def enter(module: torch.nn.Module, *_: Any) -> None:
            self.modules.append(paths[module])

        def leave(*_: Any) -> None:
            self.modules.pop()

        with contextlib.ExitStack() as stack:
            for module in (module for module in paths if not isinstance(module, torch.jit.ScriptModule)):
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            yield


def trace(model: torch.nn.Module, /, *inputs: Any, backward: bool | None = None, **named_inputs: Any) -> Trace:
    """The graphs of `model(*inputs, **named_inputs)`, on any device. `backward=None` follows `model.training`.

    The model's buffers, and PyTorch's random numbers, are left as they were.
    """
    require_module(model)
    backward = model.training if backward is None else arguments.flag("backward", backward)
    recorder, lazy = _Recorder(), torch.nn.parameter.is_lazy
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if not lazy(buffer)}
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    find_names(model)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for context in (torch.set_grad_enabled(backward), recorder.following(model), recorder):
            stack.enter_context(context)
        intercepted(recorder, FUNCTIONS, torch.func.functional_call, (model, buffers, inputs, named_inputs), {})
    if skipped := recorder.trace.skipped:
        log.warning("%d calls cannot be expressed, such as %s in %r: %s", len(skipped), skipped[0][1], *skipped[0][::2])
    elif not recorder.trace.graphs:
        log.warning("the model called no convolution and no scaled_dot_product_attention")
    return recorder.trace
