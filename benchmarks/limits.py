"""The least time that memory or arithmetic allows a graph, at the rates that this GPU is measured to reach."""

import functools

import torch

from benchmarks import peer
from fe_tuner.ops import Graph
from fe_tuner.ops.limits import limit


@functools.cache
def bytes_per_us() -> float:
    source, target = (torch.empty(2**29, dtype=torch.uint8, device="cuda") for _ in range(2))
    return 2 * source.numel() / peer.gpu_times({"copy": lambda: target.copy_(source)})["copy"]


@functools.cache
def multiplies_per_us(dtype: str) -> float:
    a, switches = torch.randn(4096, 4096, dtype=getattr(torch, dtype), device="cuda"), torch.backends.cuda.matmul
    before, switches.allow_tf32 = switches.allow_tf32, True
    time_us = peer.gpu_times({"product": lambda: a @ a.T})["product"]
    switches.allow_tf32 = before
    return 4096**3 / time_us


def least_time_us(graph: Graph) -> float:
    return limit(graph, bytes_per_us(), multiplies_per_us(graph.dtype)).time_us
