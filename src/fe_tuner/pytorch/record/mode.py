"""A torch function mode that lists the calls which cannot be intercepted, and gives CPU results a GPU's layout."""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..aten import FUNCTIONS
from ..eager.interception import current
from .recorder import Recorder

LINEAR = "accelerate leaves linear layers to PyTorch; the torch.compile backend fuses them"
_OTHER_NAME = "accelerate sees only torch.nn.functional's convolutions and attention, and not exported or compiled ones"
_REASONS = dict.fromkeys((*FUNCTIONS, "convolution", "_convolution", "conv_tbc"), _OTHER_NAME) | {"linear": LINEAR}
# On the CPU, these keep channels last.
_CHANNELS_FIRST_ON_CUDA = ("group_norm", "pixel_shuffle", "channel_shuffle", "roll")
# Called as functions, these methods would break Dynamo's graph, which they do not outside a recording.
_UNTRACEABLE = [(name, getattr(torch.Tensor, name)) for name in ("unflatten", "dim_order", "resize", "resize_as")]


class RecordingMode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            for name, method in _UNTRACEABLE:
                if func is method:
                    return getattr(args[0], name)(*args[1:], **(kwargs or {}))
            return func(*args, **(kwargs or {}))
        recorder, name = current.handler, getattr(func, "__name__", "").partition(".")[0]  # as in conv2d.default
        if not isinstance(recorder, Recorder) or recorder.is_paused:
            return func(*args, **(kwargs or {}))
        # A checkpoint runs the model again during the backward pass, which must not be recorded twice.
        with recorder.paused() if name in ("backward", "grad") else contextlib.nullcontext():
            result = func(*args, **(kwargs or {}))
        if name in _REASONS:
            recorder.record(name, _REASONS[name])
            return result
        mirrors = name == "pad" and (kwargs or {}).get("mode") in ("reflect", "replicate")
        if (mirrors or name in _CHANNELS_FIRST_ON_CUDA) and not result.is_cuda:
            return result.contiguous()
        return result
