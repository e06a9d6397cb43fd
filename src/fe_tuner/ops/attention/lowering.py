"""Attention as cuDNN takes it. A name that ends in ' is a temporary, made by the kernel that runs first."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..tensor import DTYPES, Tensor

if TYPE_CHECKING:
    from .graph import Attention

_OURS_ALONE = ("mask", "q_offsets", "kv_offsets", "offsets_valid'")


def cudnn_inputs(graph: Attention) -> tuple[Tensor, ...]:
    replaced = {tensor.name.removesuffix("'") for tensor in graph.temporaries}
    kept = tuple(tensor for tensor in graph.inputs if tensor.name not in replaced)
    return tuple(tensor for tensor in kept + graph.temporaries if tensor.name not in _OURS_ALONE)


def geometry(graph: Attention, tensor: Tensor) -> tuple[list[int], list[int]]:
    shape, strides = list(tensor.shape), list(tensor.strides)
    if len(shape) == 1:
        return [*shape, 1, 1, 1], [1, 1, 1, 1]
    if len(shape) == 2:  # the page table
        return [shape[0], 1, shape[1], 1], [shape[1], shape[1], 1, 1]
    if len(shape) == 3:  # cuDNN knows a ragged tensor by its bounds
        shape = list(graph.logical_shape(tensor.name))
        return shape, [shape[2] * strides[0], strides[1], strides[0], 1]
    return shape, strides


def lower(graph: Attention, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
    given = {name.removesuffix("'"): tensor for name, tensor in inputs.items()}
    settings = {"attn_scale": graph.score_scale} | _masks(graph, cudnn, given)
    if graph.page_size:
        settings |= dict.fromkeys(("paged_attention_k_table", "paged_attention_v_table"), given["page_table"])
        settings["paged_attention_max_seq_len_kv"] = graph.k[2]
    if graph.dropout:  # any offset into the random stream will do, so the seed serves as that too
        settings["dropout"] = (graph.dropout, given["seed"], given["seed"])
    extra = []  # an output that cuDNN takes as an argument
    if graph.bias_grad or graph.dumps_dropout:
        last = graph.outputs[-1]
        extra = [pygraph.tensor(*geometry(graph, last), getattr(cudnn.data_type, DTYPES[last.dtype].cudnn_name))]
        settings["dBias" if graph.backward else "rng_dump"] = extra[0]

    names = ["q", "k", "v", *["o", "do", "stats"] * graph.backward]
    if graph.fp8:
        names += ["descale_q", "descale_k", "descale_v"]
        backward = ["descale_o", "descale_do", "descale_p", "descale_ds", "scale_p", "scale_dq", "scale_dk", "scale_dv"]
        names += [*backward, "scale_ds"] if graph.backward else ["descale_p", "scale_p", "scale_o"]
    if graph.backward:
        settings["use_deterministic_algorithm"] = deterministic
        if graph.ragged:  # makes the workspace follow the tokens, and not the bounds
            settings |= {"max_total_seq_len_q": graph.ragged[0], "max_total_seq_len_kv": graph.ragged[1]}
    else:
        settings["generate_stats"] = graph.stats
        if "kv_len" in given and graph.q[2] > 1 and not graph.fp8:  # as one node, it would not get Hopper's kernels
            settings["implementation"] = cudnn.attention_implementation.COMPOSITE
    operation = getattr(pygraph, "sdpa" + "_fp8" * graph.fp8 + "_backward" * graph.backward)
    results = list(operation(*map(given.get, names), **settings))[: len(graph.outputs) - len(extra)] + extra

    for name, tensor in (given | dict(zip((output.name for output in graph.outputs), results))).items():
        if f"{name}_starts" in given:
            tensor.set_ragged_offset(given[f"{name}_starts"])
    return results


def _masks(graph: Attention, cudnn: Any, given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    before, after = graph.band
    prefix = "" if graph.fp8 else "diagonal_band_"
    if after is not None:
        settings["diagonal_alignment"] = getattr(cudnn.diagonal_alignment, (graph.causal or "top_left").upper())
        settings[f"{prefix}right_bound"] = after
    if before is not None:
        settings[f"{prefix}left_bound"] = before + 1
    if "kv_len" in given:
        settings |= {"use_padding_mask": True, "seq_len_q": given["q_len"], "seq_len_kv": given["kv_len"]}
    if "bias" in given:
        settings["bias"] = given["bias"]
    if graph.alibi:
        settings["use_alibi_mask"] = True
    return settings
