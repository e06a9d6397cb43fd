"""Takes the float64 reference of a product or a norm through the graph's epilogue, on inputs that suit it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import NoPlanError
from ..fusion.epilogue import Epilogue
from ..fusion.to_float64 import Bounded, bounded_outputs
from .fused import Fused
from .sampling import Expected, Memory, tolerance
from .tensor import DTYPES, Tensor, is_fp8

_SIZES = (1.0, 8.0, 1 / 8, 64.0, 1 / 64, 1000.0, 1 / 1000)  # within float16's range
_GROSS_ERROR = 0.5  # of the size
_ENOUGH, _TOO_FEW = 0.25, 0.01  # shares of the elements


def telling_size(graph: Fused) -> float:
    """How large the core's values should be, for the check to see errors in them through the epilogue.

    Behind `relu(y - 100)`, any plan would pass on values near 1. Raises NoPlanError if no size gives finite outputs.
    """
    if graph.epilogue.short_form:
        return 1.0
    shares = {}
    for size in _SIZES:
        telling, finite = _shares(graph.epilogue, graph.result.dtype, size)
        if telling >= _ENOUGH:
            return size
        if finite >= _TOO_FEW:
            shares[size] = telling
    if not shares:
        raise NoPlanError(f"{graph!r} cannot be checked: its epilogue is not finite for nearly every y")
    return max(shares, key=shares.__getitem__)


@functools.lru_cache(maxsize=256)
@np.errstate(all="ignore")
def _shares(epilogue: Epilogue, dtype: str, size: float) -> tuple[float, float]:
    """The share of elements in which a gross error of the core fails the check, and the share that is checked."""
    y, *others = np.random.default_rng(0).normal(size=(1 + len(epilogue.operands), 1000))
    operands = {each.name: values for each, values in zip(epilogue.operands, others)}
    allowed = tolerance(dtype, 1, True)
    right, wrong = (
        bounded_outputs(epilogue, np, Bounded((y + error) * size, (abs(y) + 1) * size), operands, allowed)
        for error in (0, _GROSS_ERROR)
    )
    checked = np.array([_is_checked(own, allowed, dtype) for own in right])
    differs = np.array([abs(other.values - own.values) > allowed * own.scale for own, other in zip(right, wrong)])
    return (checked & differs).any(axis=0).mean(), checked.any(axis=0).mean()


def _is_checked(output: Bounded, allowed: float, dtype: str) -> Any:
    return abs(output.values) + output.scale * allowed < DTYPES[dtype].largest


def read_operands(
    memory: Memory, expression: Epilogue, tensors: Sequence[Tensor], indices: Sequence[Any], channel_axis: int
) -> dict[str, Any]:
    """The operands' values at these indices of the core, by name. They broadcast together."""
    channel = indices[channel_axis]
    places = {"scalar": [channel * 0], "channel": [channel], "sample": [indices[0], channel], "element": indices}
    return {each.name: memory.read(tensor, *places[each.kind]) for each, tensor in zip(expression.operands, tensors)}


@np.errstate(all="ignore")
def finished(graph: Fused, memory: Memory, core: Expected) -> list[Expected]:
    """What each output should hold at the places where `core` has the value that the epilogue starts from."""
    if graph.epilogue.is_empty:
        return [core]
    xp, indices, dtype = memory.xp, core.indices, DTYPES[graph.result.dtype]
    sampled = np.broadcast_shapes(*map(np.shape, indices))
    operands = {
        name: (values + xp.zeros(sampled)).reshape(core.values.shape)
        for name, values in read_operands(memory, graph.epilogue, graph.operands, indices, graph.channel_axis).items()
    }
    outputs = bounded_outputs(graph.epilogue, xp, Bounded(core.values, core.scale), operands, core.tolerance)
    found = []
    for tensor, (values, scale) in zip(graph.outputs, outputs):
        scale = scale if is_fp8(tensor.dtype) else scale + dtype.smallest_normal
        is_checked = (
            None if graph.has_finite_results else _is_checked(Bounded(values, scale), core.tolerance, tensor.dtype)
        )
        found.append(Expected(tensor, indices, values, scale, core.tolerance, is_checked))
    return found
