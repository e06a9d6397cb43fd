"""The least time that memory or arithmetic allows a graph, at the rates that this GPU is measured to reach."""

import functools
import math
from typing import Any

import peer
import torch


@functools.cache
def bytes_per_us() -> float:
    source, target = (torch.empty(2**29, dtype=torch.uint8, device="cuda") for _ in range(2))
    return 2 * source.numel() / peer.gpu_times({"copy": lambda: target.copy_(source)})["copy"]


@functools.cache
def multiplies_per_us(dtype: str) -> float:
    torch.backends.cuda.matmul.allow_tf32 = True
    a = torch.randn(4096, 4096, dtype=getattr(torch, dtype), device="cuda")
    return 4096**3 / peer.gpu_times({"product": lambda: a @ a.T})["product"]


def multiplies(graph: Any) -> float:
    if graph.op == "matmul":
        return math.prod(graph.product_sizes)
    if not graph.op.startswith("sdpa"):
        return math.prod(graph.response_shape) * math.prod(graph.filter_shape[1:])
    queries, keys = graph.q[2], graph.k[2]
    corner = min(queries, keys)
    triangle = corner * (corner + 1) / 2
    rest = {
        None: queries * keys - triangle,
        "top_left": (queries - corner) * keys,
        "bottom_right": (keys - corner) * queries,
    }
    widths = graph.q[3] + graph.v[3] if graph.op == "sdpa" else 3 * graph.q[3] + 2 * graph.v[3]
    return math.prod(graph.q[:2]) * (triangle + rest[graph.causal]) * widths


def least_time_us(graph: Any) -> float:
    """Each tensor moves once through the GPU's memory. One that stays in the L2 cache can beat that."""
    moved = sum(tensor.nbytes for tensor in graph.inputs + graph.outputs)
    return max(moved / bytes_per_us(), multiplies(graph) / multiplies_per_us(graph.dtype))
