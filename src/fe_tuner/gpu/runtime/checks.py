"""Decides whether a call's arrays fit a plan, from what they say of themselves. It needs no GPU."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...ops.tensor import ALIGNMENT, Tensor


class View(NamedTuple):
    """What an array says of itself."""

    shape: tuple[int, ...]
    strides: tuple[float, ...]  # in elements
    dtype: str
    device: int  # -1 if it is not on a GPU
    needs_grad: bool = False


def in_order(names: list[str], inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """A call's inputs by position. A `q_len` that is left out is None."""
    rest = names[len(inputs) :]
    if len(inputs) > len(names):
        fault = f"got {len(inputs)} inputs"
    elif extra := [name for name in named if name not in rest]:
        fault = f"got {extra[0]} twice" if extra[0] in names else f"has no input {extra[0]!r}"
    elif missing := [name for name in rest if name not in named and name != "q_len"]:
        fault = f"did not get {', '.join(missing)}"
    else:
        return (*inputs, *map(named.get, rest))
    raise ArgumentError(f"the plan takes {', '.join(names)}, and {fault}")


def require_fit(name: str, view: View, tensor: Tensor, dtype: str, ordinal: int) -> None:
    """Raise unless the array is like the tensor. `dtype` is the tensor's, as the array's library holds it."""
    if view.device != ordinal:
        where = f"on GPU {view.device}" if view.device >= 0 else "not on a GPU"
        raise ArgumentError(f"{name} is {where}, and the plan runs on GPU {ordinal}")
    if view.dtype not in (tensor.dtype, dtype):
        raise ArgumentError(f"{name} has dtype {view.dtype}, and the plan takes {dtype}")
    if view.shape != tensor.shape:
        raise ArgumentError(f"{name} has shape {view.shape}, and the plan takes {tensor.shape}")
    if not tensor.has_strides(view.strides):
        raise ArgumentError(
            f"{name} has strides {view.strides}, in elements, and the plan takes {tensor.strides}: "
            "give it the graph's layout, or tune the graph in its layout"
        )
    if view.needs_grad:
        raise ArgumentError(f"{name} requires grad, and a plan records none: use torch.no_grad() or {name}.detach()")


def aligned(name: str, address: int) -> int:
    if address % ALIGNMENT or not address:
        raise ArgumentError(f"{name} starts at address {address:#x}, and must be aligned to {ALIGNMENT} bytes: copy it")
    return address


def require_apart(tensors: Sequence[Tensor], nbytes: Sequence[int], addresses: Sequence[int], inputs: int) -> None:
    """Raise if an output overlaps an input or another output. The first `inputs` tensors are the inputs."""
    for out, start in enumerate(addresses[inputs:], inputs):
        for position, other in enumerate(addresses[:out]):
            meets = start < other + nbytes[position] and other < start + nbytes[out]
            if meets and not _take_turns(tensors[position], tensors[out], start - other):
                raise ArgumentError(f"out ({tensors[out].name}) shares memory with {tensors[position].name}")


@functools.lru_cache(maxsize=4096)
def _take_turns(one: Tensor, other: Tensor, distance: int) -> bool:
    """Whether each keeps to its own part of every pixel, row or sample. `other` starts `distance` bytes after `one`."""

    def extent(tensor: Tensor, period: int) -> int:
        steps = ((size, stride * tensor.itemsize) for size, stride in zip(tensor.shape, tensor.strides))
        return tensor.itemsize + sum((size - 1) * step for size, step in steps if step % period)

    periods = {stride * tensor.itemsize for tensor in (one, other) if tensor.is_slice for stride in tensor.strides}
    return any(extent(one, period) <= distance % period <= period - extent(other, period) for period in periods)
