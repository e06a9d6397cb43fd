"""Each way that PyTorch has to run an attention graph. What can be prepared ahead of a call is."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Tensors = dict[str, torch.Tensor]
Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def _visible(graph: Any, inputs: Tensors) -> Callable[..., torch.Tensor]:
    """Whether a query sees a key, by their indices."""
    (before, after), kv_len, mask = graph.band, inputs.get("kv_len"), inputs.get("mask")
    shift = (graph.k[2] - graph.q[2]) * (graph.causal == "bottom_right")
    mask = None if mask is None else mask.expand(*graph.q[:3], graph.k[2])

    def visible(b: Any, h: Any, i: Any, j: Any) -> torch.Tensor:
        result = j >= 0 if after is None else j <= i + shift + after
        result = result if before is None else result & (j >= i + shift - before)
        result = result if kv_len is None else result & (j < kv_len[b])
        return result if mask is None else result & mask[b, h, i, j]

    return visible


def _added(graph: Any, inputs: Tensors) -> Callable[..., torch.Tensor]:
    slopes = torch.tensor(graph.alibi_slopes, device="cuda") if graph.alibi else None
    bias = inputs["bias"].expand(*graph.q[:3], graph.k[2]) if graph.bias else None

    def added(score: Any, b: Any, h: Any, i: Any, j: Any) -> torch.Tensor:
        score = score if slopes is None else score + slopes[h] * (j - i)
        return score if bias is None else score + bias[b, h, i, j]

    return added


def _mask_settings(graph: Any, inputs: Tensors) -> dict[str, Any]:
    if not (graph.lengths or graph.window or graph.alibi or graph.mask or graph.bias):
        if graph.causal == "bottom_right" and graph.q[2] > 1:
            from torch.nn.attention.bias import causal_lower_right  # takes seconds to import

            return {"attn_mask": causal_lower_right(graph.q[2], graph.k[2])}
        return {"is_causal": graph.causal == "top_left"}
    if not (graph.lengths or graph.causal or graph.window or (graph.mask and graph.bias)):
        return {"attn_mask": inputs["mask" if graph.mask else "bias"]}
    indices = [
        torch.arange(size, device="cuda").view(-1, *[1] * (3 - axis))
        for axis, size in enumerate((*graph.q[:3], graph.k[2]))
    ]
    scores = torch.where(_visible(graph, inputs)(*indices), _added(graph, inputs)(0.0, *indices), -math.inf)
    return {"attn_mask": scores.to(inputs["q"].dtype)[(None,) * (4 - scores.ndim)]}


def _dense(backend: SDPBackend, graph: Any, inputs: Tensors) -> Forward:
    settings = {
        "scale": graph.scale,
        "enable_gqa": graph.q[1] > min(graph.k[1], graph.v[1]),
        "dropout_p": graph.dropout,
    }
    settings |= _mask_settings(graph, inputs)

    def forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if graph.page_size:  # these backends know no pages
            k, v = (pool.transpose(1, 2)[inputs["page_table"]].flatten(1, 2).transpose(1, 2) for pool in (k, v))
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, **settings)

    return forward


def _flash_itself(graph: Any, inputs: Tensors) -> Forward:
    """The operator behind nested tensors and `varlen_attn`, which also has a window."""
    offsets = (inputs.get("q_offsets"), inputs.get("kv_offsets"), graph.q[2], graph.k[2])
    window = dict(zip(("window_size_left", "window_size_right"), graph.window or ()))

    def forward(*qkv: torch.Tensor) -> torch.Tensor:
        tokens = qkv if graph.ragged else (tensor.transpose(1, 2) for tensor in qkv)
        o = torch.ops.aten._flash_attention_forward(
            *tokens, *offsets, graph.dropout, bool(graph.causal), False, scale=graph.scale, **window
        )[0]
        return o if graph.ragged else o.transpose(1, 2)

    return forward


def _flex(graph: Any, inputs: Tensors) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    by_place, (batch, _, queries, _), keys = _visible(graph, inputs), graph.q, graph.k[2]
    visible = by_place
    if graph.ragged:  # one long sequence, in which a token sees those of its own part
        batch, (queries, keys), offsets = 1, graph.ragged, inputs["q_offsets"]
        part = torch.searchsorted(offsets, torch.arange(queries, device="cuda"), right=True)
        visible = lambda b, h, i, j: (part[i] == part[j]) & by_place(b, h, i, j)  # noqa: E731
    elif graph.page_size:  # the pool as one long sequence, of which each sees its own pages
        table, size, keys = inputs["page_table"].long(), graph.page_size, graph.pages * graph.page_size
        starts = torch.full((batch, graph.pages), graph.k[2], device="cuda")
        starts.scatter_(1, table, torch.arange(table.shape[1], device="cuda").expand_as(table) * size)
        visible = lambda b, h, i, j: by_place(b, h, i, starts[b, j // size] + j % size)  # noqa: E731
    settings = {"scale": graph.scale, "enable_gqa": graph.q[1] != graph.k[1]}
    if graph.band != (None, None) or graph.lengths or graph.ragged or graph.mask:
        heads = graph.mask[1] if graph.mask else 1
        settings["block_mask"] = create_block_mask(visible, batch, heads, queries, keys)
    if graph.alibi or graph.bias:
        settings["score_mod"] = _added(graph, inputs)
    compiled = functools.partial(torch.compile(flex_attention, dynamic=False), **settings)

    def forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if graph.ragged:
            return compiled(*(tensor[None].transpose(1, 2) for tensor in (q, k, v)))[0].transpose(0, 1)
        if graph.page_size:
            k, v = (pool.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for pool in (k, v))
        return compiled(q, k, v)

    return forward


def backends(graph: Any, compiling: bool) -> dict[str, Callable[[Any, Tensors], Forward]]:
    """Some of them will refuse the graph when they are called."""
    found: dict[str, Any] = {
        "cudnn": functools.partial(_dense, SDPBackend.CUDNN_ATTENTION),
        "flash": functools.partial(_dense, SDPBackend.FLASH_ATTENTION),
        "efficient": functools.partial(_dense, SDPBackend.EFFICIENT_ATTENTION),
    }
    if graph.dtype == "float32" or graph.k[1] != graph.v[1]:  # the only one that follows the switch for TF32
        found["math"] = functools.partial(_dense, SDPBackend.MATH)
    only_a_band = not (graph.lengths or graph.page_size or graph.mask or graph.bias or graph.alibi)
    if graph.ragged:
        found = {}
    if (graph.ragged or graph.window) and only_a_band:
        found["flash"] = _flash_itself
    return found | ({"flex": _flex} if compiling and not graph.dropout else {})


def call(backend: Callable[[Any, Tensors], Forward], graph: Any, inputs: Tensors) -> Callable[[], Any]:
    # PyTorch keeps the statistics only when there will be a backward pass.
    qkv = [inputs[name].detach().requires_grad_(graph.stats or graph.backward) for name in "qkv"]
    forward = backend(graph, inputs)
    if not graph.backward:
        return lambda: forward(*qkv)
    o = forward(*qkv)
    return lambda: torch.autograd.grad(o, qkv, inputs["do"], retain_graph=True)
