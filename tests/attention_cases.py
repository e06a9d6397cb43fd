"""Operands for which PyTorch's attention lays its result out in different ways. `new` makes a tensor of a shape."""

import torch
from torch.nn import functional

STRIDED = {
    "heads first": lambda new: [new(2, 4, 24, 32) for _ in "qkv"],
    "heads first, with a mask": lambda new: [*(new(2, 4, 24, 32) for _ in "qkv"), new(2, 1, 24, 24)],
    "heads last": lambda new: [new(2, 24, 4, 32).transpose(1, 2) for _ in "qkv"],
    "wider values": lambda new: [new(2, 24, 4, size).transpose(1, 2) for size in (32, 32, 64)],
    "sequence first": lambda new: [new(24, 2, 4, 32).permute(1, 2, 0, 3) for _ in "qkv"],
    "packed": lambda new: new(2, 24, 3, 4, 32).permute(2, 0, 3, 1, 4).unbind(),
    "no batch": lambda new: [new(24, 4, 32).transpose(0, 1) for _ in "qkv"],
}


def viewed(operands):
    """A model that flattens attention's result with a `view`, which works only on the strides that eager gives."""
    eagers = functional.scaled_dot_product_attention(*operands)
    order = sorted(range(eagers.ndim), key=eagers.stride, reverse=True)
    return lambda *tensors: functional.scaled_dot_product_attention(*tensors).permute(order).view(-1).sin()


def _heads(x):
    return x.unflatten(2, (-1, 32)).transpose(1, 2)


def _packed(x):
    q, k, v = map(_heads, (x * 0.5).chunk(3, 2))
    return functional.scaled_dot_product_attention(q, k, v, None, 0.0, True).transpose(1, 2).flatten(2) + 1


def _masked(x):
    mask = (x[:, None, None, :, 0] < 1).expand(-1, 6, x.shape[1], -1)
    return functional.scaled_dot_product_attention(*[_heads(x)] * 3, attn_mask=mask)


def _crossed(x):
    context = _heads(x.index_select(1, torch.arange(9, device=x.device))[..., :64])
    return functional.scaled_dot_product_attention(_heads(x), context, context, enable_gqa=True, scale=0.3)


def _under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return functional.scaled_dot_product_attention(*[_heads(x)] * 3, x[0, :, :1].mT.expand(x.shape[1], -1))


# Each takes x of (batch, length, 192).
VARYING = {
    "packed and causal": _packed,
    "a repeated mask": _masked,
    "keys of one length": _crossed,
    "autocast": _under_autocast,
    "a scale from a size": lambda x: functional.scaled_dot_product_attention(*[_heads(x)] * 3, scale=len(x) ** -2.0),
    "no batch": lambda x: functional.scaled_dot_product_attention(*[_heads(x)[0]] * 3),
}
