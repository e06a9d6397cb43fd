"""Calls an Executable on the user's arrays. Everything here is on the hot path."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .. import arguments
from ..errors import ArgumentError
from ..ops import Graph
from ..ops.tensor import Tensor
from .arrays import ALIGNMENT, Library, checked_address, library_of
from .executor import Executable

_HOST_TO_DEVICE = 1
_MOST_REMEMBERED = 32


class Runner:
    """Runs an Executable with a workspace that it borrows from the caller's allocator for each call.

    So all plans share their workspace memory, and two streams or threads never hold the same piece.
    """

    def __init__(self, executable: Executable) -> None:
        self.executable, self.device = executable, executable.device
        self._runtime = self.device.cupy.cuda.runtime
        self._captured: list[Any] = []

    def _capturing(self, stream: int) -> bool:
        return bool(stream) and self._runtime.streamIsCapturing(stream)

    def run(self, library: Library, addresses: list[Any]) -> None:
        executable, ordinal = self.executable, self.device.ordinal
        stream = library.current_stream(ordinal)
        if not executable.workspace_bytes:
            return executable.run(addresses, 0, stream)
        memory, workspace = library.scratch(executable.workspace_bytes, ordinal)
        if not library.follows_capture and self._capturing(stream):
            self._captured.append(memory)  # every replay will use it
        return executable.run(addresses, workspace, stream)


class Caller(Runner):
    """Checks a builder's arrays in full once per kind of array, and from then on by one look-up."""

    def __init__(self, graph: Graph, executable: Executable) -> None:
        super().__init__(executable)
        self._inputs: list[tuple[Tensor, set[Hashable]]] = [(tensor, set()) for tensor in graph.inputs]
        self._outputs: list[tuple[Tensor, set[Hashable]]] = [(tensor, set()) for tensor in graph.outputs]
        self._nbytes = [tensor.nbytes for tensor in graph.inputs + graph.outputs]
        self._longest = graph.longest_lengths
        with self.device.current():
            self._full_lengths = {
                name: self._constant(graph.inputs[0].shape[0], n) for name, n in self._longest.items()
            }

    def _constant(self, count: int, value: int) -> Any:
        memory = self.device.cupy.cuda.Memory(4 * count)
        values = (ctypes.c_int32 * count)(*[value] * count)
        self._runtime.memcpyAsync(
            memory.ptr, ctypes.addressof(values), 4 * count, _HOST_TO_DEVICE, self.device.stream.ptr
        )
        self.device.stream.synchronize()
        return memory

    def call(self, library: Library, arrays: Sequence[Any], out: Any) -> Any:
        device = self.device
        if device.current_context() != device.context:
            with device.current():
                return self.call(library, arrays, out)
        held: list[Any] = []
        addresses, result = self._prepare(library, arrays, out, held)
        self.run(library, addresses)
        return result

    def bind(self, library: Library, arrays: Sequence[Any], out: Any) -> Callable[[], Any]:
        device, run = self.device, self.run
        held: list[Any] = []
        with device.current():
            addresses, result = self._prepare(library, arrays, out, held)
            if held:  # lengths are on their way, and the calls may come on another stream
                self._runtime.streamSynchronize(library.current_stream(device.ordinal))
        results = result if isinstance(result, tuple) else (result,)
        held += [library.keep(array) for array in (*arrays, *results) if isinstance(array, library.array_type)]

        def bound() -> Any:
            if device.current_context() == device.context:
                run(library, addresses)
            else:
                with device.current():
                    run(library, addresses)
            return result

        bound.buffers = held  # type: ignore[attr-defined]
        return bound

    def _prepare(self, library: Library, arrays: Sequence[Any], out: Any, held: list[Any]) -> tuple[list[int], Any]:
        """The addresses of all inputs and outputs, and what the call returns."""
        addresses = self._addresses(library, arrays, self._inputs, held)
        if out is not None:
            return addresses, self._use_out(library, out, addresses, held)
        results = []
        for tensor, _ in self._outputs:
            array, address = library.empty(tensor, self.device.ordinal)
            results.append(array)
            addresses.append(address)
        return addresses, results[0] if len(results) == 1 else tuple(results)

    def _addresses(
        self, library: Library, arrays: Sequence[Any], wanted: list[tuple[Tensor, set[Hashable]]], held: list[Any]
    ) -> list[int]:
        addresses = []
        for array, (tensor, accepted) in zip(arrays, wanted):
            try:
                facts, address = library.facts(array)
            except (AttributeError, TypeError, RuntimeError):  # not this library's array, or one with no memory
                facts, address = None, 0
            if facts not in accepted or address % ALIGNMENT or not address:
                if tensor.role == "lengths" and not library_of(array):
                    address = self._host_lengths(library, tensor, array, held)
                else:
                    name = tensor.name if wanted is self._inputs else f"out ({tensor.name})"
                    address = checked_address(library, array, tensor, self.device.ordinal, name)
                    if len(accepted) < _MOST_REMEMBERED:
                        accepted.add(facts)
            addresses.append(address)
        return addresses

    def _use_out(self, library: Library, out: Any, addresses: list[int], held: list[Any]) -> Any:
        results = tuple(out) if isinstance(out, tuple | list) else (out,)
        if len(results) != len(self._outputs):
            names = ", ".join(tensor.name for tensor, _ in self._outputs)
            raise ArgumentError(f"out must have one array for each of {names}, and has {len(results)}")
        nbytes = self._nbytes
        for start in self._addresses(library, results, self._outputs, held):
            end = start + nbytes[len(addresses)]
            for position, other in enumerate(addresses):
                if start < other + nbytes[position] and other < end:
                    tensors = [tensor.name for tensor, _ in self._inputs + self._outputs]
                    raise ArgumentError(f"out ({tensors[len(addresses)]}) shares memory with {tensors[position]}")
            addresses.append(start)
        return results[0] if len(results) == 1 else results

    def _host_lengths(self, library: Library, tensor: Tensor, value: Any, held: list[Any]) -> int:
        """Lengths given as Python numbers are checked and sent. None stands for the full length."""
        if value is None:
            return self._full_lengths[tensor.name].ptr
        [batch], stream = tensor.shape, library.current_stream(self.device.ordinal)
        values = list(value) if arguments.is_sequence(value) else [value] * batch
        if len(values) > batch:
            raise ArgumentError(f"{tensor.name} has {len(values)} lengths, and the plan's batch is {batch}")
        if self._capturing(stream):
            raise ArgumentError(f"{tensor.name} must be an int32 array on the GPU while a CUDA graph is captured")
        # Sequences left out are padding, and keep length 0.
        lengths = (ctypes.c_int32 * batch)(
            *(arguments.integer(tensor.name, length, 0, self._longest[tensor.name]) for length in values)
        )
        memory, address = library.scratch(4 * batch, self.device.ordinal)
        held.append(memory)
        # From pageable memory, this returns once the driver has its own copy.
        self._runtime.memcpyAsync(address, ctypes.addressof(lengths), 4 * batch, _HOST_TO_DEVICE, stream)
        return address
