"""PyTorch's global and per-thread settings that decide how a call runs."""

from typing import Any, NamedTuple

import torch
from torch import _C  # the getters behind torch.backends, whose properties are too slow to read at every call
from torch.autograd import forward_ad

from ..ops import Graph
from ..search.options import Options


class Switches(NamedTuple):
    grad: bool
    autocast: Any  # a dtype, or False
    cudnn: bool
    cudnn_attention: bool
    benchmark: bool
    deterministic: bool
    deterministic_convolutions: bool
    precision: str

    def restrict(self, options: Options, graph: Graph) -> Options:
        convolution = not graph.op.startswith("sdpa")
        return options._replace(
            deterministic=self.deterministic or (self.deterministic_convolutions and convolution),
            tf32=self.precision == "tf32" or not graph.can_use_tf32,
        )


def numerics() -> tuple[bool, bool, str]:
    """The last three of the switches."""
    return (
        _C._get_deterministic_algorithms(),
        _C._get_cudnn_deterministic(),
        _C._get_fp32_precision_getter("cuda", "conv"),
    )


def switches(device_type: str = "cuda") -> tuple[Any, ...]:
    """The fields of `Switches`."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_cudnn_benchmark(),
        *numerics(),
    )


def is_transformed() -> bool:
    """Whether vmap, grad or forward-mode differentiation is under way, none of which can follow a plan."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether something records PyTorch's operators, or, as checkpointing does, will run them again without us."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._get_tracing_state()
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
    )
