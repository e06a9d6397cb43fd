"""PyTorch's settings that decide how a call runs."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ..ops import Graph
from ..search.options import Options, tf32_is_overridden
from . import private

_modes = private.modes()
_get = private.switches() or SimpleNamespace(
    deterministic=torch.are_deterministic_algorithms_enabled,
    cudnn_deterministic=lambda: torch.backends.cudnn.deterministic,
    cudnn_enabled=lambda: torch.backends.cudnn.enabled,
    cudnn_attention_enabled=torch.backends.cuda.cudnn_sdp_enabled,
    precision=lambda _, kind: (
        (torch.backends.cudnn.conv if kind == "conv" else torch.backends.cuda.matmul).fp32_precision
    ),
)
_precision, _product_precision = (partial(_get.precision, "cuda", kind) for kind in ("conv", "matmul"))


def numerics() -> tuple[Any, ...]:
    """The switches that can change which plan a convolution may use. Layers read them in every call."""
    return _get.deterministic(), _get.cudnn_deterministic(), _precision(), _get.cudnn_enabled()


def launch_switches() -> tuple[Any, ...]:
    """The switches that compiled code reads as it runs, and that a replay of it would not."""
    return *numerics(), _product_precision(), _get.cudnn_attention_enabled()


def restricted(options: Options, graph: Graph) -> Options:
    """The options, with determinism and TF32 as PyTorch's switches now set them for such a graph."""
    convolution = not graph.op.startswith("sdpa")
    tf32 = (_precision() if convolution else _product_precision()) == "tf32"
    tf32 = (tf32 or graph.op == "matmul") and not tf32_is_overridden()  # a matmul is only offered with TF32 on
    return options._replace(
        deterministic=_get.deterministic() or (_get.cudnn_deterministic() and convolution),
        tf32=tf32 or not graph.can_use_tf32,
    )


def switches_for(graph: Graph) -> tuple[Options, bool]:
    """A value that changes whenever a switch that matters to this graph does."""
    return restricted(Options(), graph), _get.cudnn_enabled()


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if not torch.amp.is_autocast_available(device.type):  # as on the meta device
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


@contextlib.contextmanager
def kept_random_state() -> Iterator[None]:
    """Leave PyTorch's random numbers as they were."""
    before = random_state()
    try:
        yield
    finally:
        restore_random_state(before)


def random_state() -> list[torch.Tensor]:
    """The state of the CPU's generator, and of each GPU's once CUDA has started."""
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]


def restore_random_state(state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    torch.cuda.set_rng_state_all(state[1:])


def cudnn_switch(op: str) -> Callable[[], bool]:
    return _get.cudnn_attention_enabled if op == "sdpa" else _get.cudnn_enabled


def has_saved_tensor_hooks() -> bool:
    return _modes.saved_tensor_hooks(False) is not None


def is_transformed() -> bool:
    """Whether vmap, jvp or the like is running, or a non-reentrant checkpoint, whose second pass is not routed."""
    if not _modes or (torch.is_grad_enabled() and has_saved_tensor_hooks()):
        return True
    return is_under_a_transform()


def is_under_a_transform() -> bool:
    """Whether vmap, jvp or the like is running."""
    return not _modes or bool(_modes.transforms_active() or _modes.dual_level() >= 0)


def is_in_a_function() -> bool:
    """Whether an autograd.Function's forward is running, as a reentrant checkpoint's first pass is."""
    return bool(_modes) and not _modes.forward_mode_is_on() and not torch.is_inference_mode_enabled()


def is_checkpointed() -> bool:
    """Whether this may be a pass of a reentrant checkpoint. Its second pass comes inside the backward pass."""
    return is_in_a_function() or (torch.is_grad_enabled() and _is_in_a_backward_pass())


def _is_in_a_backward_pass() -> bool:
    return bool(_modes) and _modes.backward_pass() != -1


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_watched() -> bool:
    """Whether something may be recording PyTorch's operators, and would miss a plan."""
    return bool(not _modes or _modes.dispatch_modes() or _modes.tracing_state())


def getters(op: str, dtype: torch.dtype) -> list[Callable[[], Any]]:
    """The getters of the switches that can change such a call's route, other than those in its dispatch keys."""
    found = [torch.is_grad_enabled, cudnn_switch(op), _get.deterministic, _modes.dual_level]
    if op != "sdpa":
        found.append(_get.cudnn_deterministic)
    if autocast_dtype("cuda"):
        found.append(partial(torch.get_autocast_dtype, "cuda"))
    elif dtype == torch.float32:
        found.append(_product_precision if op == "sdpa" else _precision)
    if torch.is_grad_enabled():
        return [*found, has_saved_tensor_hooks, _is_in_a_backward_pass]
    return [*found, _modes.forward_mode_is_on]
