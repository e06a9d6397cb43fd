"""Operands for which PyTorch's attention lays its result out in different ways. `new` makes a tensor of a shape."""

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
