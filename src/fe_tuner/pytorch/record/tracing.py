"""trace and recording: run a model's code, and write its convolutions and attention down as a workload."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from ... import arguments
from ..eager import interception
from ..eager.stand_ins import find_names
from ..models import require_module
from ..switches import kept_random_state
from .mode import LINEAR, RecordingMode
from .recorder import Recorder
from .traces import Trace

log = logging.getLogger("fe_tuner")


def recording() -> contextlib.AbstractContextManager[Trace]:
    """Record the graphs of all that this thread runs inside the `with`, on any device. Gives the trace."""
    return _recording(Recorder())


def trace(model: torch.nn.Module, /, *inputs: Any, backward: bool | None = None, **named_inputs: Any) -> Trace:
    """The graphs of `model(*inputs, **named_inputs)`, on any device. `backward=None` follows `model.training`.

    The model's buffers, and PyTorch's random numbers, are left as they were.
    """
    require_module(model)
    backward = model.training if backward is None else arguments.flag("backward", backward)
    recorder, lazy = Recorder(model), torch.nn.parameter.is_lazy
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if not lazy(buffer)}
    for path, module in model.named_modules():
        for name, child in module.named_children() if not isinstance(module, torch.jit.ScriptModule) else ():
            if isinstance(child, torch.jit.ScriptModule):
                recorder.trace._skip(f"{path}.{name}".lstrip("."), "forward", "TorchScript's calls cannot be seen")
    with (
        kept_random_state(),
        torch.compiler.set_stance("force_eager"),
        torch.set_grad_enabled(backward),
        _recording(recorder),
    ):
        torch.func.functional_call(model, buffers, inputs, named_inputs)
    return recorder.trace


@contextlib.contextmanager
def _recording(recorder: Recorder) -> Iterator[Trace]:
    find_names()
    before = interception.begin(recorder)
    try:
        with RecordingMode():
            yield recorder.trace
    finally:
        interception.end(before)
    if skipped := [each for each in recorder.trace.skipped if each.reason != LINEAR]:
        module, function, reason = skipped[0]
        log.warning("%d calls stay with PyTorch, such as %s in %r: %s", len(skipped), function, module, reason)
    elif not recorder.trace.graphs:
        log.warning("the model called no convolution and no scaled_dot_product_attention")
