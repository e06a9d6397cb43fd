"""What tells one kind of call from another. Each takes its function's own arguments, and also gives the operands.

They call no helper, because they run at every call.
"""

from collections.abc import Hashable
from typing import Any

from .switches import switches

Keyed = tuple[Hashable, tuple[Any, ...]]


def convolution_key(input: Any, weight: Any, bias: Any = None, *settings: Any, **named: Any) -> Keyed:
    x, w, b, dtype = input, weight, bias, input.dtype
    key = (
        (type(x), x.shape, x.stride(), dtype, x.device, x.requires_grad),
        (type(w), w.shape, w.stride(), w.dtype, w.device, w.requires_grad),
        b is None or (type(b), b.shape, b.stride(), b.dtype, b.device, b.requires_grad),
        switches(dtype),
        settings,
        *named.items(),
    )
    return key, (x, w) if b is None else (x, w, b)


def attention_key(query: Any, key: Any, value: Any, attn_mask: Any = None, *settings: Any, **named: Any) -> Keyed:
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    facts = [(type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
    return (*facts, switches(query.dtype), settings, *named.items()), tensors


def hashable(value: Any) -> Any:
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value
