"""What PyTorch runs for each of fe_tuner's graphs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import fe_tuner
from benchmarks import peer_attention
from fe_tuner.gpu.system.device import open_device
from fe_tuner.pytorch import comparing, native, tensors

Call = Callable[[], Any]

_ROUNDS = 21


def versions() -> str:
    gpu, software, _ = open_device().platform
    return f"{gpu.model}, {software}, PyTorch {torch.__version__}"


def gpu_times(calls: dict[str, Call]) -> dict[str, float]:
    return dict(zip(calls, comparing.gpu_times(open_device(), list(calls.values()), _ROUNDS)))


empty = functools.partial(tensors.empty, device="cuda")


def random_inputs(graph: fe_tuner.Graph) -> list[torch.Tensor]:
    """Sequences have their full length, on scattered pages. Statistics are so large that no probability exceeds 1."""

    def filled(tensor: Any) -> torch.Tensor:
        if tensor.role == "lengths":
            return empty(tensor).fill_(tensor.limits[0])
        if tensor.role == "pages":
            return empty(tensor).copy_(torch.randperm(tensor.span).view(tensor.shape) % (tensor.limits[0] + 1))
        return empty(tensor).normal_(8 * (tensor.name == "stats"), 0.5)

    return list(map(filled, graph.inputs))


def convolution(graph: Any, inputs: list[torch.Tensor]) -> Call:
    if any(before != after for before, after in graph.padding):
        raise NotImplementedError("PyTorch has no uneven padding")
    return native.prepared_call(graph, inputs[: 2 + ("bias" in graph.arguments)])


def fused(graph: Any, inputs: list[torch.Tensor]) -> Call:
    """A convolution or a matrix product with its epilogue, in place where PyTorch can."""
    if "float8" in graph.dtype:
        raise NotImplementedError("only attention is compared in FP8")
    if "epilogue" in graph.arguments:
        return functools.partial(native.layer, graph, *inputs)
    named = {tensor.name: value for tensor, value in zip(graph.anonymous.inputs, inputs)}
    epilogue = graph.epilogue.short_form
    if graph.op != "matmul":
        product = convolution(graph, inputs)
    elif len(graph.b) == 2:
        product = functools.partial(functional.linear, named["a"], named["b"].T, named.get("bias"))
    else:
        product = lambda: torch.baddbmm(named["bias"], *inputs[:2]) if epilogue.bias else torch.bmm(*inputs[:2])  # noqa: E731
    activation = {
        None: lambda y: y,
        "relu": torch.relu_,
        "relu6": functools.partial(functional.relu6, inplace=True),
        "leaky_relu": functools.partial(functional.leaky_relu_, negative_slope=epilogue.negative_slope),
        "gelu": functional.gelu,
        "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
        "silu": functools.partial(functional.silu, inplace=True),
        "sigmoid": torch.sigmoid_,
        "tanh": torch.tanh_,
    }[epilogue.activation]
    residual = named.get("residual")
    return lambda: activation(product() if residual is None else product().add_(residual))


def warmed_calls(graph: fe_tuner.Graph, inputs: list[torch.Tensor], compiling: bool = False) -> dict[str, Call]:
    """Each way that PyTorch has, after its first call, in which it tunes. `compiling` adds torch.compile's."""
    if compiling:
        torch._dynamo.config.recompile_limit = 1000  # all graphs share a few functions
    if not graph.op.startswith("sdpa"):
        calls = {"eager": fused(graph, inputs)}
        if compiling:
            calls["compiled"] = torch.compile(calls["eager"], dynamic=False, fullgraph=True)
        for call in calls.values():
            call()
        return calls
    calls, named = {}, {tensor.name: value for tensor, value in zip(graph.inputs, inputs)}
    for name, backend in peer_attention.backends(graph, compiling).items():
        with warnings.catch_warnings(action="ignore"):
            try:
                call = peer_attention.call(backend, graph, named)
                call()
                calls[name] = call
            except RuntimeError as error:
                if "No available kernel" not in str(error):  # which is how a backend declines
                    print(f"{name} does not run {graph}: {' '.join(str(error).split())[:300]}")
    if not calls and not compiling:
        raise NotImplementedError("no fused backend of PyTorch's runs it")
    return calls
