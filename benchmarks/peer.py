"""What PyTorch runs for each of fe_tuner's graphs."""

import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import fe_tuner
from fe_tuner.gpu.device import open_device
from fe_tuner.gpu.timer import timer

Call = Callable[[], Any]

_ROUNDS, _BURST_US = 21, 300
_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def versions() -> str:
    gpu, software, _ = open_device().platform
    return f"{gpu.model}, {software}, PyTorch {torch.__version__}"


def gpu_times(calls: dict[str, Call]) -> dict[str, float]:
    """Median us per call, by the timer that the search uses, with longer bursts and more rounds."""
    clock, functions = timer(open_device()), list(calls.values())
    for call in functions:
        call()
    slowest = max(time for [time] in clock.time(functions, [1] * len(calls), 1))
    burst = max(1, min(16, round(_BURST_US / slowest)))
    samples = clock.time(functions, [burst] * len(calls), _ROUNDS if slowest < 20_000 else 3)
    return {name: median(times) for name, times in zip(calls, samples)}


def empty(tensor: Any) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.strides, dtype=getattr(torch, tensor.dtype), device="cuda")


def random_inputs(graph: fe_tuner.Graph) -> list[torch.Tensor]:
    """Sequences have their full length. Statistics are large enough that no probability exceeds 1."""
    longest = graph.longest_lengths
    return [
        empty(t).fill_(longest[t.name]) if t.name in longest else empty(t).normal_(8 * (t.name == "stats"), 0.5)
        for t in graph.inputs
    ]


def convolution(graph: Any, inputs: list[torch.Tensor]) -> Call:
    rank = len(graph.stride)
    padding = [before for before, _ in graph.padding]
    if any(before != after for before, after in graph.padding):
        raise NotImplementedError("PyTorch has no uneven padding")
    if graph.op == "conv":
        forward = getattr(functional, f"conv{rank}d")
        return lambda: forward(*inputs, None, graph.stride, padding, graph.dilation, graph.groups)
    if graph.op == "conv_transpose":
        forward = getattr(functional, f"conv_transpose{rank}d")
        return lambda: forward(*inputs, None, graph.stride, padding, graph.output_padding, graph.groups, graph.dilation)
    like = empty(graph.outputs[0])  # gives only the shape and the layout
    dgrad = graph.op == "conv_dgrad"
    dy, x, w = (inputs[0], like, inputs[1]) if dgrad else (inputs[1], inputs[0], like)
    geometry = (None, graph.stride, padding, graph.dilation, False, [0] * rank, graph.groups, [dgrad, not dgrad, False])
    return lambda: torch.ops.aten.convolution_backward.default(dy, x, w, *geometry)[0 if dgrad else 1]


def _attention(graph: Any, inputs: list[torch.Tensor], backend: SDPBackend) -> Call:
    # PyTorch keeps the statistics only when there will be a backward pass.
    q, k, v = (tensor.detach().requires_grad_(graph.stats or graph.op == "sdpa_backward") for tensor in inputs[:3])
    settings = {"scale": graph.scale, "enable_gqa": q.shape[1] != k.shape[1], "is_causal": graph.causal == "top_left"}
    if graph.causal == "bottom_right" and q.shape[2] > 1:
        from torch.nn.attention.bias import causal_lower_right  # takes seconds to import

        settings["attn_mask"] = causal_lower_right(q.shape[2], k.shape[2])

    def forward() -> torch.Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, **settings)

    if graph.op == "sdpa":
        return forward
    o = forward()
    return lambda: torch.autograd.grad(o, (q, k, v), inputs[4], retain_graph=True)


def warmed_calls(graph: fe_tuner.Graph, inputs: list[torch.Tensor]) -> dict[str, Call]:
    """Each way that PyTorch has, after its first call, in which it tunes."""
    if not graph.op.startswith("sdpa"):
        call = convolution(graph, inputs)
        call()
        return {"conv": call}
    calls = {}
    for name, backend in _BACKENDS.items():
        with warnings.catch_warnings(action="ignore"):
            try:
                call = _attention(graph, inputs, backend)
                call()
                calls[name] = call
            except RuntimeError:  # this backend cannot run the graph
                continue
    if not calls:
        raise NotImplementedError("no fused backend of PyTorch's runs it")
    return calls
