"""trace and recording: run a model's code, and write its convolutions and attention down as a workload."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ... import arguments
from ...errors import ArgumentError
from .. import private
from ..eager import interception
from ..eager.acceleration import undo
from ..eager.stand_ins import find_names
from ..models import Model, model_of
from ..record.mode import LINEAR, RecordingMode
from ..record.recorder import Recorder
from ..record.traces import Trace
from ..switches import kept_random_state

log = logging.getLogger("fe_tuner")


def recording() -> contextlib.AbstractContextManager[Trace]:
    """Record the graphs of all that this thread runs inside the `with`, on any device. Gives the trace."""
    return _recording(Recorder())


def trace(
    model: Any,
    /,
    *inputs: Any,
    backward: bool | None = None,
    backend_options: Mapping[str, Any] | None = None,
    **named_inputs: Any,
) -> Trace:
    """The graphs of `model(*inputs, **named_inputs)`, on any device. `backward=None` follows `model.training`.

    They are those that `accelerate` runs or, with `backend_options`, those that the backend would with these options.
    The model is a module or one of its methods. Its buffers, and PyTorch's random numbers, are left as they were.
    """
    model = model_of(model)
    backward = model.module.training if backward is None else arguments.flag("backward", backward)
    if model.method or backend_options is not None:
        model = model.copy(shares_parameters=True)
        run = functools.partial(_compiled(model, backend_options), *inputs, **named_inputs)
    else:
        lazy = torch.nn.parameter.is_lazy
        buffers = {name: buffer.clone() for name, buffer in model.module.named_buffers() if not lazy(buffer)}
        run = functools.partial(torch.func.functional_call, model.module, buffers, inputs, named_inputs)
    recorder = Recorder(model.module)
    for path, module in model.module.named_modules():
        for name, child in module.named_children() if not isinstance(module, torch.jit.ScriptModule) else ():
            if isinstance(child, torch.jit.ScriptModule):
                recorder.trace._skip(f"{path}.{name}".lstrip("."), "forward", "TorchScript's calls cannot be seen")
    with (
        kept_random_state(),
        torch.compiler.set_stance("force_eager") if backend_options is None else private.unlimited_compilations(),
        torch.set_grad_enabled(backward),
        _recording(recorder),
    ):
        run()
    return recorder.trace


def _compiled(model: Model, options: Mapping[str, Any] | None) -> Callable[..., Any]:
    if options is None:
        return model.call
    from ..compile import compile_or_record
    from ..compile.options import session_for

    if not isinstance(options, Mapping):
        raise ArgumentError(f"backend_options must be a dict, such as {{}}, not {options!r}")
    session, config = session_for(options, None)
    undo(model.module)
    return torch.compile(
        model.call, backend=functools.partial(compile_or_record, session=session, config=config), dynamic=False
    )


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
