"""Ways to call a layer in or beside one of PyTorch's modes, whose switches Dynamo puts into its graph."""

import functools

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def _inside(mode, layer, x):
    with mode():
        return layer(x)


def _beside(mode, layer, x):
    with mode():
        scale = x.abs().mean()
    return layer(x + scale)


def _attending(layer, x):
    y = layer(x).flatten(2)[:, None]
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(y, y, y)


MODES = {
    "autocast": functools.partial(_inside, lambda: torch.autocast("cpu")),
    "no_grad": functools.partial(_beside, torch.no_grad),
    "inference_mode": functools.partial(_beside, torch.inference_mode),
    "sdpa_kernel": _attending,
    "vmap": lambda layer, x: torch.vmap(torch.sin)(layer(x)),
    "grad": lambda layer, x: torch.func.grad(lambda y: y.sin().sum())(layer(x)),
    "jvp": lambda layer, x: layer(torch.func.jvp(torch.sin, (x,), (x,))[1]),
}


def modes_now():
    return [
        *(torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(torch.backends.cuda.flash_sdp_enabled(), torch._C._are_functorch_transforms_active()),
    ]
