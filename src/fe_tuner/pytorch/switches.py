"""PyTorch's settings that decide how a call runs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import _C  # the getters behind torch.backends, whose properties are too slow to read at every call
from torch.autograd import forward_ad

from ..ops import Graph
from ..search.options import Options

_precision = partial(_C._get_fp32_precision_getter, "cuda", "conv")
_dual_level = partial(getattr, forward_ad, "_current_level")
_saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


class Numerics(NamedTuple):
    deterministic: bool
    deterministic_convolutions: bool
    tf32: bool

    def restrict(self, options: Options, graph: Graph) -> Options:
        convolution = not graph.op.startswith("sdpa")
        return options._replace(
            deterministic=self.deterministic or (self.deterministic_convolutions and convolution),
            tf32=self.tf32 or not graph.can_use_tf32,
        )


def numerics() -> Numerics:
    return Numerics(_C._get_deterministic_algorithms(), _C._get_cudnn_deterministic(), _precision() == "tf32")


def wants_equal_bits() -> bool:
    return bool(_C._get_deterministic_algorithms() or _C._get_cudnn_deterministic())


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def cudnn_switch(op: str) -> Callable[[], bool]:
    return _C._get_cudnn_sdp_enabled if op == "sdpa" else _C._get_cudnn_enabled


def is_transformed() -> bool:
    """Whether vmap, jvp or the like is under way, or a checkpoint, which will run the call again without us."""
    checkpointed = torch.is_grad_enabled() and _saved_tensor_hooks() is not None
    return bool(_C._are_functorch_transforms_active() or _dual_level() >= 0 or checkpointed)


def is_watched() -> bool:
    """Whether something records PyTorch's operators, and would miss a plan."""
    return bool(_C._len_torch_dispatch_stack() or _C._get_tracing_state())


def getters(op: str, dtype: torch.dtype) -> list[Callable[[], Any]]:
    """Those that matter to a call just now, apart from what shows in a tensor's dispatch keys."""
    found = [torch.is_grad_enabled, cudnn_switch(op), _C._get_deterministic_algorithms, _dual_level]
    found += [_C._get_cudnn_deterministic] * (op != "sdpa")
    if autocast_dtype("cuda"):
        found.append(partial(torch.get_autocast_dtype, "cuda"))
    elif dtype == torch.float32:
        found.append(_precision)
    return found + [lambda: _saved_tensor_hooks() is None] * torch.is_grad_enabled()
