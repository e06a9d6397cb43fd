"""Inputs to tune on, examples of inputs, and the dictionary that a user's own pygraph takes."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import ArgumentError
from ...ops import Graph
from ...ops.host_values import HOST_ROLES, host_bytes
from ...ops.pygraph import UserGraph
from ...ops.references import fill_inputs
from ...ops.tensor import Tensor
from ..runtime.arrays import Library, checked_address, cupy_library, native, on_gpu
from ..system.device import Device
from .memory import GpuMemory

_DEVICE_TO_HOST = 2


class Given(dict[str, Any]):
    """Addresses by tensor name. It keeps the arrays behind them alive."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: list[Any] = []
        self.library: Library | None = None

    def add(self, tensor: Tensor, array: Any, device: Device, loosely: bool = False) -> None:
        library, array = native(tensor.name, array)
        array = library.keep(array)
        self.library = self.library or library
        self.arrays.append(array)
        wanted = _as_given(library, array, tensor) if loosely else tensor
        self[tensor.name] = checked_address(library, array, wanted, device.ordinal)


def _require_mapping(inputs: Any) -> None:
    if not hasattr(inputs, "keys"):
        raise ArgumentError(f"inputs must map the graph's tensors to arrays, not be a {type(inputs).__name__}")


def graph_inputs(graph: Graph, inputs: Any, device: Device) -> Given:
    _require_mapping(inputs)
    tensors, given = {tensor.name: tensor for tensor in graph.inputs}, Given()
    in_a_search = {tensor.name: other.name for tensor, other in zip(graph.inputs, graph.anonymous.inputs)}
    for name in inputs.keys():  # noqa: SIM118  (example_inputs() has keys, and iterates over its arrays)
        if name not in tensors:
            raise ArgumentError(f"inputs has {name!r}, and the graph's inputs are {', '.join(tensors)}")
        tensor, array = tensors[name], inputs[name]
        if tensor.role in HOST_ROLES and not on_gpu(array):
            values = np.frombuffer(host_bytes(tensor, array), tensor.dtype).reshape(tensor.shape)
            with device.current():
                array = device.cupy.asarray(values)
        given.add(tensor, array, device)
        if tensor.role in HOST_ROLES:  # a bad length or page would take the GPU's context down
            host_bytes(tensor, given.arrays[-1].tolist())
    addresses = {in_a_search[name]: address for name, address in given.items()}
    given.clear()
    given.update(addresses)
    return given


def pygraph_arrays(graph: UserGraph, pack: Any, tensors: tuple[Tensor, ...], device: Device) -> Given:
    """The addresses of `tensors`, from a dictionary for `execute` or the arrays that the pygraph was built from."""
    _require_mapping(pack)
    by_uid = dict(getattr(graph.pygraph, "_data_bindings", {}))
    for key, array in pack.items():
        if key is not None:
            by_uid[_uid(graph, key)] = array
    given = Given()
    for tensor in tensors:
        array = by_uid.get(graph.uids[tensor.name])
        if array is None:
            continue
        if tensor.role == "scalar" or type(array) is int:  # a host value, or a bare address
            given[tensor.name] = array
        else:
            given.add(tensor, array, device, loosely=True)
    return given


def _uid(graph: UserGraph, key: Any) -> int:
    try:
        tensor = graph.pygraph.find_tensor(key if isinstance(key, str | int) else key.uid)
    except (AttributeError, ValueError) as error:
        raise ArgumentError(f"{key!r} does not name one tensor of the pygraph: {error}") from None
    if tensor is None or not (isinstance(key, str | int) or key is tensor):
        raise ArgumentError(f"{getattr(key, 'name', key)!r} is not a tensor of this pygraph")
    return tensor.uid


def _as_given(library: Library, array: Any, tensor: Tensor) -> Tensor:
    """The tensor in the array's own shape, if that is the same memory, such as a matrix for a batch of one."""
    view = library.view(array)
    if tensor.role == "opaque":
        return Tensor(tensor.name, view.shape, view.strides, view.dtype)  # type: ignore[arg-type]
    ours, theirs = ([pair for pair in zip(t.shape, t.strides) if pair[0] != 1] for t in (tensor, view))
    flat = len(theirs) == 1 and theirs[0] == (tensor.span, 1) and tensor.span == math.prod(tensor.shape)
    if ours == theirs or flat:
        return Tensor(tensor.name, view.shape, view.strides, tensor.dtype)  # type: ignore[arg-type]
    return tensor


def can_be_random(tensor: Tensor) -> bool:
    return tensor.role == "data" and tensor.dtype in ("float16", "bfloat16", "float32", "float64")


def pygraph_tuning_inputs(graph: UserGraph, inputs: Mapping[Any, Any], device: Device) -> Given:
    given = pygraph_arrays(graph, inputs, graph.inputs, device)
    left_out = (tensor for tensor in graph.inputs if tensor.name not in given)
    if missing := [tensor.name for tensor in left_out if not can_be_random(tensor)]:
        raise ArgumentError(
            f"inputs must give {', '.join(missing)}: random values will not do for scalars, or for integer, FP8, "
            "ragged or reordered tensors"
        )
    return given


def fill_with_examples(graph: Graph | UserGraph, addresses: Sequence[int], device: Device) -> None:
    """Write the random inputs that a search uses, and wait until they are there."""
    with device.current():
        memory = GpuMemory(graph.inputs, {tensor.name: address for tensor, address in zip(graph.inputs, addresses)})
        memory.given.clear()  # they are ours to write
        fill_inputs(graph, memory)
        device.cupy.cuda.get_current_stream().synchronize()


def example_arrays(graph: Graph | UserGraph, device: Device) -> list[Any]:
    with device.current():
        arrays = [cupy_library().maker(tensor)() for tensor in graph.inputs]
    fill_with_examples(graph, [array.data.ptr for array in arrays], device)
    return arrays


def to_host(graph: Graph, given: Mapping[str, int], device: Device) -> dict[str, bytes]:
    """The user's inputs as bytes, for a worker process."""
    copies = {t.name: ctypes.create_string_buffer(t.nbytes) for t in graph.inputs if t.name in given}
    with device.current():
        device.wait()
        for name, copy in copies.items():
            device.cupy.cuda.runtime.memcpy(ctypes.addressof(copy), given[name], len(copy), _DEVICE_TO_HOST)
    return {name: copy.raw for name, copy in copies.items()}


def to_device(copies: Mapping[str, bytes], device: Device) -> Given:
    given = Given()
    with device.current():
        given.arrays = [device.cupy.asarray(np.frombuffer(data, dtype=np.uint8)) for data in copies.values()]
    given.update({name: array.data.ptr for name, array in zip(copies, given.arrays)})
    return given
