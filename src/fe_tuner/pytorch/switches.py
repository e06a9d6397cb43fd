"""PyTorch's settings that decide how a call runs. Its getters are used directly, since every call reads them."""

from typing import Any, NamedTuple

import torch
from torch import float32, get_autocast_dtype, is_autocast_enabled, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _get_cudnn_deterministic,
    _get_cudnn_enabled,
    _get_cudnn_sdp_enabled,
    _get_deterministic_algorithms,
    _get_fp32_precision_getter,
)
from torch.autograd import forward_ad

from ..ops import Graph
from ..search.options import Options

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class Switches(NamedTuple):
    grad: bool
    autocast: Any  # a dtype, or False
    cudnn: bool
    cudnn_attention: bool
    transformed: bool  # by vmap, jvp or the like, or by a checkpoint, which will run the call again without us
    deterministic: bool
    deterministic_convolutions: bool
    tf32: bool

    def restrict(self, options: Options, graph: Graph) -> Options:
        convolution = not graph.op.startswith("sdpa")
        return options._replace(
            deterministic=self.deterministic or (self.deterministic_convolutions and convolution),
            tf32=self.tf32 or not graph.can_use_tf32,
        )


def switches(dtype: torch.dtype = float32) -> tuple[Any, ...]:
    """The fields of `Switches`, for a call on this dtype."""
    return (
        grad := is_grad_enabled(),
        is_autocast_enabled() and get_autocast_dtype("cuda"),
        _get_cudnn_enabled(),
        _get_cudnn_sdp_enabled(),
        _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (grad and _saved_tensor_hooks(False) is not None),
        _get_deterministic_algorithms(),
        _get_cudnn_deterministic(),
        dtype is not float32 or _get_fp32_precision_getter("cuda", "conv") == "tf32",
    )


def is_watched() -> bool:
    """Whether something records PyTorch's operators, and would miss a plan."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())
