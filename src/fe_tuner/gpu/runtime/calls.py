"""Calls an Executable on the user's arrays. Everything here is on the hot path."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...ops import Graph
from ...ops.host_values import HOST_ROLES, host_bytes
from ...ops.tensor import ALIGNMENT, Tensor
from .arrays import NOT_AN_ARRAY, Library, checked_address, library_of
from .branches import offered
from .checks import require_apart
from .executor import Executable
from .launcher import Launcher, needs_launcher

_HOST_TO_DEVICE = 1
_MOST_REMEMBERED = 32

Wanted = list[tuple[Tensor, set[Hashable]]]  # each tensor, and the kinds of array that were found to fit it


class PreparedFilter(NamedTuple):
    """What a kernel has made of a constant filter. `prepare(stream)` makes it again, in the same memory."""

    memory: Any
    prepare: Callable[[int], None]


Constants = Mapping[int, dict[str, PreparedFilter]]  # by each constant's address, and then by the kernel


class Runner:
    """Runs an Executable with a workspace that it borrows from the caller's allocator for each call.

    So all plans share their workspace memory, and two streams or threads never hold the same piece.
    """

    def __init__(self, executable: Executable, short: bool = False) -> None:
        self.executable, self.device = executable, executable.device
        self.launcher = Launcher(executable) if short else None
        self._prepared_launcher = Launcher(executable) if short and executable.weights_bytes else None
        self._runtime = self.device.cupy.cuda.runtime
        self._captured: list[Any] = []

    def capturing(self, stream: int) -> bool:
        return bool(stream) and self._runtime.streamIsCapturing(stream)

    def run(self, library: Library, addresses: list[Any], weights: int = 0) -> None:
        executable, stream, workspace = self.executable, library.current_stream(self.device.ordinal), 0
        capturing, memory = stream and self._runtime.streamIsCapturing(stream), None
        if executable.workspace_bytes:
            memory = library.scratch(executable.workspace_bytes)
            workspace = library.scratch_address(memory)
            if capturing and not library.follows_capture:
                self._captured.append(memory)  # every launch of the caller's graph will use it
        if (launcher := self._prepared_launcher if weights else self.launcher) and not capturing:
            launcher.run(library, (*addresses, workspace, weights), stream)
        elif capturing and (branch := offered.get()) and branch.is_for(addresses):
            work = functools.partial(executable.run, addresses, workspace, weights=weights)
            branch.launch(self.device, stream, work, memory)
        else:
            executable.run(addresses, workspace, stream, weights)


class Caller(Runner):
    """Checks a builder's arrays in full once per kind of array, and from then on by one look-up."""

    def __init__(self, graph: Graph, executable: Executable, time_us: float | None) -> None:
        super().__init__(executable, needs_launcher(time_us))
        self._inputs: Wanted = [(tensor, set()) for tensor in graph.inputs]
        self._outputs: Wanted = [(tensor, set()) for tensor in graph.outputs]
        self._tensors = graph.inputs + graph.outputs
        self._nbytes = [tensor.nbytes for tensor in self._tensors]
        with self.device.current():
            self._full_lengths = {t.name: self._constant(t, *t.limits) for t in graph.inputs if t.role == "lengths"}

    def _constant(self, tensor: Tensor, value: int) -> Any:
        memory = self.device.cupy.cuda.Memory(tensor.nbytes)
        self._send(host_bytes(tensor, value), memory.ptr, self.device.stream.ptr)
        self.device.stream.synchronize()
        return memory

    def _send(self, data: bytes, address: int, stream: int) -> None:
        """Copy to the GPU. From pageable memory, this returns once the driver has its own copy."""
        buffer = ctypes.create_string_buffer(data)
        self._runtime.memcpyAsync(address, ctypes.addressof(buffer), len(data), _HOST_TO_DEVICE, stream)

    def shortcut(self, library: Library) -> Callable[[Sequence[Any]], Any]:
        """`call` for the usual case, flattened, since each Python call costs a tenth of PyTorch's whole one.

        It returns None, and does nothing, unless the arrays are like some that `call` has accepted.
        """
        device, context, facts, address_of = self.device, self.device.context, library.facts, library.address
        accepted, makers = [kinds for _, kinds in self._inputs], [library.maker(tensor) for tensor, _ in self._outputs]
        count, single, run, ordinal = len(accepted), len(makers) == 1, self.run, device.ordinal

        def call(arrays: Sequence[Any]) -> Any:
            if (
                len(arrays) != count
                or device.current_context() != context
                or (ordinal and library.is_elsewhere(ordinal))
            ):
                return None
            addresses = []
            try:
                for array, kinds in zip(arrays, accepted):
                    address = address_of(array)
                    if address % ALIGNMENT or not address or facts(array) not in kinds:
                        return None
                    addresses.append(address)
            except NOT_AN_ARRAY:
                return None
            if single:
                result = makers[0]()
                addresses.append(address_of(result))
            else:
                result = tuple(make() for make in makers)
                addresses += map(address_of, result)
            run(library, addresses)
            return result

        return call

    def unchecked(self, library: Library, otherwise: Callable[..., Any], constants: Constants) -> Callable[..., Any]:
        """A function like `call`, for a caller that has checked all but the inputs' addresses. It may ignore `out`."""
        rebuilds_filter, ordinal = bool(self.executable.weights_bytes), self.device.ordinal
        device, context, address_of, run = self.device, self.device.context, library.address, self.run
        makers = [library.maker(tensor) for tensor, _ in self._outputs]
        single = len(makers) == 1

        def call(*arrays: Any, out: Any = None) -> Any:
            addresses = [*map(address_of, arrays)]
            for address in addresses:
                if address % ALIGNMENT or not address:
                    return otherwise(*arrays)
            if device.current_context() != context or (ordinal and library.is_elsewhere(ordinal)):
                return otherwise(*arrays)
            if single:
                addresses.append(address_of(result := makers[0]() if out is None else out))
            else:
                addresses += map(address_of, result := tuple(make() for make in makers))
            run(library, addresses, self._prepared(library, addresses, constants) if rebuilds_filter else 0)
            return result

        return call

    def _prepared(self, library: Library, addresses: list[int], constants: Constants) -> int:
        """The address of the rebuilt filter, or 0 if it must be rebuilt in the call."""
        if (made := constants.get(addresses[1])) is None:
            return 0
        if (kernel := self.executable.weights_kernel) not in made:
            if self.capturing(stream := library.current_stream(self.device.ordinal)):
                return 0
            # Not from the caller's allocator, which may be filling a CUDA graph's own pool.
            memory = self.device.cupy.cuda.Memory(self.executable.weights_bytes)
            prepared = PreparedFilter(memory, functools.partial(self.executable.prepare_weights, addresses, memory.ptr))
            prepared.prepare(stream)
            self._runtime.streamSynchronize(stream)
            made[kernel] = prepared
        return made[kernel].memory.ptr

    def call(self, library: Library, arrays: Sequence[Any], out: Any) -> Any:
        device = self.device
        if device.current_context() != device.context or (device.ordinal and library.is_elsewhere(device.ordinal)):
            with library.working_on(device):
                return self.call(library, arrays, out)
        held: list[Any] = []
        addresses, result = self.prepare(library, arrays, out, held)
        self.run(library, addresses)
        return result

    def prepare(self, library: Library, arrays: Sequence[Any], out: Any, held: list[Any]) -> tuple[list[int], Any]:
        """The addresses of all inputs and outputs, and what the call returns. `held` gets what must stay alive."""
        addresses = self._addresses(library, arrays, self._inputs, held)
        if out is not None:
            return addresses, self._use_out(library, out, addresses, held)
        results = [library.maker(tensor)() for tensor, _ in self._outputs]
        addresses += map(library.address, results)
        return addresses, results[0] if len(results) == 1 else tuple(results)

    def _addresses(self, library: Library, arrays: Sequence[Any], wanted: Wanted, held: list[Any]) -> list[int]:
        addresses = []
        for array, (tensor, accepted) in zip(arrays, wanted):
            try:
                facts, address = library.facts(array), library.address(array)
            except NOT_AN_ARRAY:
                facts, address = None, 0
            if facts not in accepted or address % ALIGNMENT or not address:
                if tensor.role in HOST_ROLES and not library_of(array):
                    address = self._from_host(library, tensor, array, held)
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
        addresses += self._addresses(library, results, self._outputs, held)
        require_apart(self._tensors, self._nbytes, addresses, len(self._inputs))
        return results[0] if len(results) == 1 else results

    def _from_host(self, library: Library, tensor: Tensor, value: Any, held: list[Any]) -> int:
        """Check Python numbers, send them to the GPU, and return their address. None is the full length."""
        if value is None and tensor.role == "lengths":
            return self._full_lengths[tensor.name].ptr
        data, stream = host_bytes(tensor, value), library.current_stream(self.device.ordinal)
        if self.capturing(stream):
            raise ArgumentError(
                f"{tensor.name} must be an array of {tensor.dtype} on the GPU while a CUDA graph is captured"
            )
        held.append(library.scratch(len(data)))
        address = library.scratch_address(held[-1])
        self._send(data, address, stream)
        return address
