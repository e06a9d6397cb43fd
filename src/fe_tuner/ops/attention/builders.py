"""The attention builders and their shape rules."""

import math
from collections.abc import Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ..graph import Graph
from ..tensor import dtype_name
from .graph import Attention

Shape = Sequence[int]

LAYOUTS = {"bhsd": "bhsd", "bshd": "bshd"}
_ALIGNMENTS = {"top_left": "top_left", "bottom_right": "bottom_right"}


def sdpa(
    q: Shape,
    k: Shape | None = None,
    v: Shape | None = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    stats: bool = False,
    lengths: bool = False,
    dtype: Any = "float16",
    layout: Any = "bhsd",
) -> Graph:
    """Attention on shapes (B, H, S, D). Its plan maps `q, k, v` to `o`, or with `stats` to `o, stats`.

    With `lengths`, the shapes are upper bounds, and the plan also takes each sequence's `kv_len` and `q_len`.
    """
    stats, lengths = arguments.flag("stats", stats), arguments.flag("lengths", lengths)
    return _build("sdpa", q, k, v, causal, scale, stats, lengths, dtype, layout)


def sdpa_backward(
    q: Shape,
    k: Shape | None = None,
    v: Shape | None = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    dtype: Any = "float16",
    layout: Any = "bhsd",
) -> Graph:
    """The gradients of `sdpa`. Its plan maps `q, k, v, o, do, stats` to `dq, dk, dv`."""
    return _build("sdpa_backward", q, k, v, causal, scale, False, False, dtype, layout)


def _build(
    op: str, q: Any, k: Any, v: Any, causal: Any, scale: Any, stats: bool, lengths: bool, dtype: Any, layout: Any
) -> Graph:
    q = _shape("q", q)
    k = q if k is None else _shape("k", k)
    v = k if v is None else _shape("v", v)
    if k[0] != q[0]:
        raise ArgumentError(f"k[0], the batch, must equal that of q ({q[0]}), not {k[0]}")
    if q[1] % k[1]:
        raise ArgumentError(
            f"k[1], the heads ({k[1]}), must divide those of q ({q[1]}): shapes are (B, H, S, D) in every layout"
        )
    if k[3] != q[3]:
        raise ArgumentError(f"k[3], the head size, must equal that of q ({q[3]}), not {k[3]}")
    if v[:3] != k[:3]:
        raise ArgumentError(f"v must have the batch, heads and length of k {k[:3]}, not {v[:3]}")
    if op == "sdpa_backward" and q[2] == k[2] == 1:
        raise ArgumentError("q[2] and k[2] cannot both be 1: cuDNN has no backward pass for one query and one key")
    dtype = dtype_name(dtype)
    if dtype == "float32":
        raise ArgumentError("dtype must be float16 or bfloat16 for attention, not float32")
    layout = arguments.choice("layout", layout, LAYOUTS)
    causal = _alignment(causal, q[2], k[2], lengths)
    graph = Attention(op, q, k, v, causal, _scale(scale, q[3]), stats, lengths, dtype, layout)
    _ = graph.tensors  # refuses tensors that are too large
    return graph


def _shape(name: str, value: Any) -> tuple[int, ...]:
    shape = arguments.shape(name, value, (4,), "(B, H, S, D)")
    if shape[3] % 8:
        raise ArgumentError(f"{name}[3], the head size, must be a multiple of 8 for cuDNN, not {shape[3]}")
    return shape


def _alignment(causal: Any, queries: int, keys: int, lengths: bool) -> str | None:
    if causal is False:
        return None
    if causal is True:
        if queries != keys:
            raise ArgumentError(
                f"causal=True is ambiguous with {queries} queries and {keys} keys. Say 'top_left' if query i sees "
                "keys 0 to i, as in PyTorch, or 'bottom_right' if the last query sees every key, as in decoding"
            )
        return "top_left"
    alignment = arguments.choice("causal, unless True or False,", causal, _ALIGNMENTS)
    if lengths:
        return alignment
    if alignment == "bottom_right" and queries > keys:
        raise ArgumentError(f"causal='bottom_right' needs at least as many keys ({keys}) as queries ({queries})")
    return "top_left" if queries == keys else alignment


def _scale(scale: Any, head_size: int) -> float | None:
    if scale is None:
        return None
    value = arguments.number("scale", scale)
    if not 1e-6 <= value <= 1e6:
        raise ArgumentError(f"scale must lie between 1e-6 and 1e6, not {scale!r}")
    return None if math.isclose(value, head_size**-0.5, rel_tol=1e-12) else value
