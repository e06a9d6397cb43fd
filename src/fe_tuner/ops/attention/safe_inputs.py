"""Gives cuDNN copies of the inputs that it cannot be trusted with.

It reads out of bounds on a length or a page that is out of range. And it multiplies the padding by zero, so an Inf or
NaN there leaks into the result. After most forward passes `settle.cu` mends that, which needs no copy.
"""

from typing import NamedTuple

from ..graph import SAFE_COPY
from ..kernel import Kernel
from ..tensor import Tensor
from ..triton_kernel import Constant, Wide, triton_kernel
from .spec import AttentionSpec

_INDICES = ("kv_len", "q_len", "page_table")
_INDICES_FOR_A_BLOCK, _ELEMENTS_FOR_A_BLOCK = 512, 8192
# The bits of the largest padding that is kept: finite, and too small for a product to overflow.
_LARGEST = {"float16": 0x7BFF, "bfloat16": 0x477F, "float8_e4m3fn": 0x7E, "float8_e5m2": 0x7B}


class SafeInputs(NamedTuple):
    kernels: tuple[Kernel, ...]
    copies: dict[str, Tensor]  # by the name of the input that each replaces


def safe_inputs(graph: AttentionSpec) -> SafeInputs:
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    indices, padded = [name for name in _INDICES if name in inputs], []
    if "q_len" in inputs and (graph.backward or graph.dropout):
        padded = ["q", "k", "v", "do"] if graph.backward else ["k", "v"]
    copies = {name: inputs[name]._replace(name=f"{SAFE_COPY}{name}'") for name in indices + padded}
    kernels = [_clamping(inputs, copies)] if indices else []
    kernels += [_cleaning(inputs[name], copies[name], inputs["kv_len" if name in "kv" else "q_len"]) for name in padded]
    return SafeInputs(tuple(kernels), copies)


def _clamping(inputs: dict[str, Tensor], copies: dict[str, Tensor]) -> Kernel:
    arguments: dict[str, object] = {}
    for name in _INDICES:
        arguments |= {name: inputs.get(name), f"safe_{name}": copies.get(name)}
    bounds = [(Wide(inputs[name].span), *inputs[name].limits) if name in inputs else (0, 0) for name in _INDICES]
    arguments |= {"bounds": tuple(bounds), "BLOCK": Constant(_INDICES_FOR_A_BLOCK)}
    blocks = -(-max(count for count, _ in bounds) // _INDICES_FOR_A_BLOCK)
    return triton_kernel("attention_inputs:clamp_indices", blocks, arguments)


def _cleaning(tensor: Tensor, copy: Tensor, lengths: Tensor) -> Kernel:
    (batch, heads, rows, size), bits = tensor.shape, 8 * tensor.itemsize
    columns = 1 << (size - 1).bit_length()
    tile_rows = max(1, _ELEMENTS_FOR_A_BLOCK // columns)
    arguments = {
        "source": tensor._replace(dtype=f"uint{bits}"),
        "target": copy._replace(dtype=f"uint{bits}"),
        "lengths": lengths,
        "heads": heads,
        "rows": rows,
        "strides": tuple(Wide(stride // 8) for stride in tensor.strides[:3]),
        "SIZE": Constant(size),
        "MAGNITUDE": Constant(2 ** (bits - 1) - 1),
        "LARGEST": Constant(_LARGEST[tensor.dtype]),
        "ROWS": Constant(tile_rows),
        "COLUMNS": Constant(columns),
    }
    return triton_kernel("attention_inputs:clean_padding", batch * heads * -(-rows // tile_rows), arguments)
