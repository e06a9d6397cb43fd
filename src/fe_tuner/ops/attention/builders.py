"""The attention builders and their rules. docs/attention.md says what each argument means."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ..graph import Graph
from ..tensor import dtype_name
from .graph import Attention
from .spec import Sizes

Shape = Sequence[int]

LAYOUTS = {"bhsd": "bhsd", "bshd": "bshd"}
_ALIGNMENTS = {"top_left": "top_left", "bottom_right": "bottom_right"}
_FLAGS = ("stats", "lengths", "bias_grad", "alibi", "packed_qkv")


def sdpa(
    q: Shape,
    k: Shape | None = None,
    v: Shape | None = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    stats: bool = False,
    lengths: bool = False,
    ragged: bool | int | Shape = False,
    page_size: int | None = None,
    pages: int | None = None,
    window: int | Shape | None = None,
    mask: bool | Shape = False,
    bias: bool | Shape = False,
    alibi: bool = False,
    dropout: float = 0.0,
    packed_qkv: bool = False,
    q_strides: Shape | None = None,
    k_strides: Shape | None = None,
    v_strides: Shape | None = None,
    dtype: Any = "float16",
    layout: Any = "bhsd",
) -> Graph:
    """Attention on shapes (B, H, S, D). Its plan maps `q, k, v` to `o`, or with `stats` to `o, stats`.

    With `lengths`, `ragged` or `page_size`, the shapes are upper bounds. `graph.inputs` lists all that the plan takes.
    """
    return _build("sdpa", locals())


def sdpa_backward(
    q: Shape,
    k: Shape | None = None,
    v: Shape | None = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    lengths: bool = False,
    ragged: bool | int | Shape = False,
    window: int | Shape | None = None,
    mask: bool | Shape = False,
    bias: bool | Shape = False,
    bias_grad: bool = False,
    alibi: bool = False,
    dropout: float = 0.0,
    packed_qkv: bool = False,
    q_strides: Shape | None = None,
    k_strides: Shape | None = None,
    v_strides: Shape | None = None,
    dtype: Any = "float16",
    layout: Any = "bhsd",
) -> Graph:
    """The gradients of `sdpa`. Its plan maps `q, k, v, o, do, stats` to `dq, dk, dv`, and with `bias_grad`, `dbias`."""
    return _build("sdpa_backward", locals())


def _build(op: str, given: dict[str, Any]) -> Graph:
    q, k, v = _shapes(given["q"], given["k"], given["v"])
    dtype = dtype_name(given["dtype"])
    fields: dict[str, Any] = {name: arguments.flag(name, given.get(name, False)) for name in _FLAGS}
    fields |= _paging(given.get("page_size"), given.get("pages"), k)
    fields["ragged"] = _ragged(given["ragged"], q, k, "pages" in fields)
    # Offsets say the lengths, and pages need them.
    fields["lengths"] = not fields["ragged"] and (fields["lengths"] or "pages" in fields)
    fields["causal"] = _alignment(given["causal"], q[2], k[2], bool(fields["lengths"] or fields["ragged"]))
    fields |= {name: _score_shape(name, given[name], (*q[:3], k[2])) for name in ("mask", "bias")}
    fields |= {"scale": _scale(given["scale"], q[3]), "dropout": _dropout(given["dropout"])}
    fields["window"] = _window(given["window"], fields["causal"])
    layout = arguments.choice("layout", given["layout"], LAYOUTS)
    if fields["packed_qkv"] or (fields["ragged"] and "pages" not in fields):  # these are token by token
        layout = "bshd"
    graph = Attention(op, q, k, v, dtype, layout, **fields)
    strides: dict[str, Any] = {f"{name}_strides": _strides(graph, name, given[f"{name}_strides"]) for name in "qkv"}
    graph = dataclasses.replace(graph, **strides)
    _refuse_what_no_kernel_has(graph)
    _ = graph.tensors  # refuses tensors that are too large
    return graph


def _shapes(q: Any, k: Any, v: Any) -> tuple[Sizes, Sizes, Sizes]:
    q = _shape("q", q)
    k = q if k is None else _shape("k", k)
    v = k if v is None else _shape("v", v)
    if k[0] != q[0]:
        raise ArgumentError(f"k[0], the batch, must equal that of q ({q[0]}), not {k[0]}")
    for name, heads in (("k", k[1]), ("v", v[1])):
        if q[1] % heads:
            raise ArgumentError(
                f"{name}[1], the heads ({heads}), must divide those of q ({q[1]}): "
                "shapes are (B, H, S, D) in every layout"
            )
    if k[3] != q[3]:
        raise ArgumentError(f"k[3], the head size, must equal that of q ({q[3]}), not {k[3]}")
    if v[::2] != k[::2]:
        raise ArgumentError(f"v must have the batch and length of k {k[::2]}, not {v[::2]}")
    return q, k, v


def _shape(name: str, value: Any) -> Sizes:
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


def _dropout(dropout: Any) -> float:
    if not 0 <= (share := arguments.number("dropout", dropout)) < 1:
        raise ArgumentError(f"dropout must be at least 0 and below 1, not {dropout!r}")
    return share


def _paging(page_size: Any, pages: Any, k: Sizes) -> dict[str, int]:
    if page_size is None:
        if pages is not None:
            raise ArgumentError("pages needs a page_size")
        return {}
    page_size = arguments.integer("page_size", page_size, 1)
    if page_size.bit_count() != 1:
        raise ArgumentError(f"page_size must be a power of two for cuDNN, not {page_size}")
    enough = k[0] * -(-k[2] // page_size)
    return {"page_size": page_size, "pages": arguments.integer("pages", enough if pages is None else pages, 1)}


def _pair(name: str, value: Any, least: int, meaning: str) -> Sizes:
    if len(value) != 2:
        raise ArgumentError(f"{name} must be one integer or a pair {meaning}, not {value!r}")
    return tuple(arguments.integer(name, item, least) for item in value)


def _ragged(ragged: Any, q: Sizes, k: Sizes, paged: bool) -> Sizes | None:
    if ragged is False:
        return None
    if ragged is True:
        ragged = (q[0] * q[2], k[0] * k[2])
    totals = _pair("ragged", ragged if arguments.is_sequence(ragged) else [ragged] * 2, 1, "(tokens of q, of k and v)")
    return (totals[0], totals[0]) if paged else totals


def _window(window: Any, causal: str | None) -> Sizes | None:
    if window is None:
        return None
    if not arguments.is_sequence(window):
        if not causal:
            raise ArgumentError("window as one number needs causal; otherwise give a pair (keys before, keys after)")
        return arguments.integer("window", window, 1) - 1, 0
    pair = _pair("window", window, 0, "(keys before, keys after)")
    if causal and pair[1]:
        raise ArgumentError(f"window reaches {pair[1]} keys ahead, which causal forbids")
    return pair


def _score_shape(name: str, value: Any, scores: Sizes) -> Sizes | None:
    if isinstance(value, bool):
        return scores if value else None
    shape = arguments.shape(name, value, (4,), "(B, H, queries, keys), or True")
    if shape[3] != scores[3] or any(size not in (1, full) for size, full in zip(shape, scores)):
        raise ArgumentError(f"{name} must have shape {scores}, or 1 for any of the first three, not {shape}")
    return shape


def _strides(graph: Attention, name: str, value: Any) -> Sizes | None:
    if value is None:
        return None
    if graph.packed_qkv or graph.ragged or graph.page_size:
        raise ArgumentError(f"{name}_strides cannot be combined with packed_qkv, ragged or page_size")
    if not arguments.is_sequence(value) or len(value) != 4:
        raise ArgumentError(f"{name}_strides must be four strides, in elements, not {value!r}")
    usual = graph.tensors[name]
    strides = tuple(
        arguments.integer(f"{name}_strides", stride, 1, 2**40) if size > 1 else plain
        for size, stride, plain in zip(usual.shape, value, usual.strides)
    )
    if strides[3] != 1 or any(stride * usual.itemsize % 16 for stride in strides[:3]):
        raise ArgumentError(f"{name}_strides must end in 1, after multiples of 16 bytes, not be {tuple(value)}")
    return None if strides == usual.strides else strides


def _refuse_what_no_kernel_has(graph: Attention) -> None:
    (queries, size), (keys, value_size) = graph.q[2:], graph.v[2:]
    bottom_right = graph.causal == "bottom_right" and graph.band != (None, None)
    padded = graph.lengths or graph.ragged
    faults = {
        "q[2] and k[2] cannot both be 1: cuDNN has no backward pass for one query and one key": (
            graph.backward and queries == keys == 1
        ),
        "dropout needs more than one query in cuDNN": graph.dropout and queries == 1,
        "alibi needs causal='top_left' in cuDNN": graph.alibi and graph.causal != "top_left",
        "causal='bottom_right' cannot be combined with mask, bias or dropout in cuDNN; put it into the mask": (
            bottom_right and (graph.mask or graph.bias or graph.dropout)
        ),
        f"window needs at least as many keys ({keys}) as queries ({queries}) in cuDNN, or lengths": (
            graph.window and queries > keys and not padded
        ),
        "bias_grad needs a bias with a row for each query, and no mask, lengths or ragged": (
            graph.bias_grad and (not graph.bias or graph.bias[2] != queries or graph.mask or padded)
        ),
        "packed_qkv needs as many keys as queries, and no pages": graph.packed_qkv
        and (queries != keys or graph.page_size or len(set(graph.ragged or ())) > 1),
        "dtype cannot be float32 with dropout or bias_grad": (
            graph.dtype == "float32" and (graph.dropout or graph.bias_grad)
        ),
        "v must have as many heads as k in FP8, and in float32's backward pass": (
            graph.k[1] != graph.v[1] and (graph.fp8 or (graph.dtype == "float32" and graph.backward))
        ),
        "dtype can be FP8 only with head sizes that are multiples of 16": graph.fp8 and (size % 16 or value_size % 16),
        "dtype cannot be FP8 with mask, bias or alibi: cuDNN's FP8 attention has none": (
            graph.fp8 and (graph.mask or graph.bias or graph.alibi)
        ),
        "dtype cannot be FP8 with ragged: cuDNN crashes on a sequence with no queries. Use lengths": (
            graph.fp8 and graph.ragged
        ),
        "dtype can be FP8 in the backward pass only if q[2] is a multiple of 16: cuDNN gets dq's last rows wrong": (
            graph.fp8 and graph.backward and queries % 16
        ),
        "dtype cannot be FP8 with dropout: cuDNN crashes when asked for the mask, so no plan could be checked": (
            graph.fp8 and graph.dropout
        ),
    }
    if fault := next((message for message, applies in faults.items() if applies), None):
        raise ArgumentError(fault)
