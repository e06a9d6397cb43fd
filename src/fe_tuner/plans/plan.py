"""A Plan: a way to run one graph, ready to be called."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from ..cache.entry import Entry
from ..errors import ArgumentError
from ..gpu.runtime.arrays import LIBRARIES, Library, checked_address, cupy_library, library_of, native, on_gpu
from ..gpu.runtime.binding import Binding
from ..gpu.runtime.calls import Caller, Constants, Runner
from ..gpu.runtime.checks import in_order
from ..gpu.runtime.executor import Executable
from ..ops import Computation, Graph, describe
from ..ops.host_values import HOST_ROLES
from ..ops.pygraph import UserGraph
from ..program import Program
from ..search.bench import Trial

Origin = Literal["tuned", "cache", "heuristic"]


class Inputs(tuple[Any, ...]):
    """Arrays in the plan's order that also go by name: both `plan(*inputs)` and `plan(**inputs)` work."""

    names: Sequence[str]

    def keys(self) -> Sequence[str]:
        return self.names

    def values(self) -> tuple[Any, ...]:
        return tuple(self)

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.names, self)

    def __getitem__(self, key: Any) -> Any:
        return dict(self.items())[key] if isinstance(key, str) else super().__getitem__(key)


class Plan(ABC):
    """Runs one graph. `tune`, `load` and `preload` make it. Safe to call from many threads and on many streams."""

    graph: Any

    def __init__(
        self, graph: Computation, program: Program, executable: Executable, origin: Origin, entry: Entry | None
    ) -> None:
        self._computation, self._program, self._device = graph, program, executable.device
        self._result = result = entry.result if entry and origin != "heuristic" else None
        self.source = origin
        self.check = entry.result.built.check if entry else "none"
        self.time_us = result.time_us if result else None
        self.default_time_us = result.default_time_us if result else None
        self.workspace_bytes = executable.workspace_bytes

    @property
    def trials(self) -> tuple[Trial, ...]:
        return tuple(self._result.trials) if self._result else ()

    @abstractmethod
    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Queue the computation on the caller's current stream, and return arrays of the inputs' own library."""

    @abstractmethod
    def bind(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Callable[[], Any]:
        """Check fixed buffers once. Returns a function that runs the plan on what they hold by then."""

    @abstractmethod
    def example_inputs(self) -> Any:
        """Random CuPy arrays that the plan can be called with."""

    def __repr__(self) -> str:
        lines = [f"Plan for {describe(self._computation.problem)}", f"  {self._program}"]
        if self._program.fence:
            lines[-1] += ", behind a fence"
        if self._program.mending:
            lines[-1] += ", then a scan for Inf and NaN"
        if result := self._result:
            lines.append(
                f"  {result.time_us:.1f} us on {self._device.platform.gpu.model}, "
                f"{result.default_time_us / result.time_us:.2f}x {result.baseline}'s first guess; "
                f"{result.effort.tried} tried, {result.effort.rejected} rejected"
            )
            lines += [f"  caveat: {caveat}" for caveat in result.caveats]
        lines.append(f"  source: {self.source}, check: {self.check}, workspace: {self.workspace_bytes} bytes")
        return "\n".join(lines)


class GraphPlan(Plan):
    """The plan of a builder's graph. `on_other_gpu` loads it for the GPU that a call's inputs are on."""

    def __init__(
        self,
        graph: Graph,
        program: Program,
        executable: Executable,
        origin: Origin,
        entry: Entry | None,
        on_other_gpu: Callable[[int], Any],
    ) -> None:
        super().__init__(graph, program, executable, origin, entry)
        self.graph, self._on_other_gpu = graph, on_other_gpu
        self._names = [tensor.name for tensor in graph.inputs]
        self._callers = {executable.device.ordinal: Caller(graph, executable, self.time_us)}
        self._shortcuts: dict[tuple[Library, Caller], Callable[[Sequence[Any]], Any]] = {}
        self._shortcut: Callable[[Sequence[Any]], Any] = lambda inputs: None  # for the last call's library and GPU

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        if out is None and stream is None and not named and (result := self._shortcut(inputs)) is not None:
            return result
        if named or len(inputs) != len(self._names):
            inputs = in_order(self._names, inputs, named)
        library = LIBRARIES.get(type(inputs[0])) or library_of(inputs[0])
        if library is None:
            return self._call_through_dlpack(inputs, out, stream)
        caller = self._callers.get(library.ordinal(inputs[0])) or self._caller_for(library, inputs[0])
        if stream is not None:
            with library.working_on(caller.device, stream):
                return caller.call(library, inputs, out)
        if (library, caller) not in self._shortcuts:
            self._shortcuts[library, caller] = caller.shortcut(library)
        self._shortcut = self._shortcuts[library, caller]
        return caller.call(library, inputs, out)

    def bind(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Callable[[], Any]:
        inputs = in_order(self._names, inputs, named)
        library = library_of(inputs[0])
        if library is None:
            raise ArgumentError(f"bind takes CuPy arrays or PyTorch tensors, not {type(inputs[0]).__name__}")
        caller = self._caller_for(library, inputs[0])
        with library.working_on(caller.device, stream):
            return Binding(caller, library, inputs, out, stream).call

    def example_inputs(self) -> Inputs:
        from ..gpu.measure.inputs import example_arrays

        inputs = Inputs(example_arrays(self.graph, self._device))
        inputs.names = tuple(self._names)
        return inputs

    def _caller_for(self, library: Library, array: Any) -> Caller:
        ordinal = library.ordinal(array)
        if ordinal < 0:
            checked_address(library, array, self.graph.inputs[0], self._device.ordinal)  # raises
        if ordinal not in self._callers:
            self._callers.setdefault(ordinal, self._on_other_gpu(ordinal)._callers[ordinal])
        return self._callers[ordinal]

    def _call_through_dlpack(self, inputs: tuple[Any, ...], out: Any, stream: Any) -> Any:
        """Call on another library's arrays, and wait, because that library knows nothing of our stream."""
        library = cupy_library()
        caller = self._caller_for(library, native(self._names[0], inputs[0])[1])
        with library.working_on(caller.device, stream):
            arrays = [
                array if tensor.role in HOST_ROLES and not on_gpu(array) else native(tensor.name, array)[1]
                for tensor, array in zip(self.graph.inputs, inputs)
            ]
            outs = out if isinstance(out, tuple | list) else [out]
            result = caller.call(library, arrays, None if out is None else [native("out", a)[1] for a in outs])
            caller.device.cupy.cuda.get_current_stream().synchronize()
        if out is not None:
            return out
        if not hasattr(inputs[0], "__array_namespace__"):
            return result
        convert = inputs[0].__array_namespace__().from_dlpack
        return tuple(map(convert, result)) if isinstance(result, tuple) else convert(result)


def unchecked_call(
    plan: GraphPlan, library: Library, otherwise: Callable[..., Any], constants: Constants | None = None
) -> Callable[..., Any]:
    """See `Caller.unchecked`. It is no method, since a plan's methods are public."""
    return plan._callers[plan._device.ordinal].unchecked(library, otherwise, {} if constants is None else constants)


class PygraphPlan(Plan):
    """The plan of a user's pygraph. It takes the dictionary that `execute` takes, and provides the workspace."""

    def __init__(
        self, graph: UserGraph, program: Program, executable: Executable, origin: Origin, entry: Entry | None
    ) -> None:
        super().__init__(graph, program, executable, origin, entry)
        self.graph, self._described, self._runner = graph.pygraph, graph, Runner(executable)

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        return self.bind(*inputs, out=out, stream=stream, **named)()

    def bind(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Callable[[], Any]:
        from ..gpu.measure.inputs import pygraph_arrays

        if len(inputs) != 1 or named or out is not None:
            raise ArgumentError("a pygraph's plan takes one dictionary of its inputs and outputs, as execute does")
        graph, runner = self._described, self._runner
        tensors = graph.inputs + graph.outputs
        given = pygraph_arrays(graph, inputs[0], tensors, self._device)
        if missing := [tensor.name for tensor in tensors if tensor.name not in given]:
            raise ArgumentError(f"the dictionary has no array for {', '.join(missing)}")
        library = given.library or cupy_library()

        def call() -> None:
            with library.working_on(runner.device, stream):
                runner.run(library, [given[tensor.name] for tensor in tensors])

        return call

    def example_inputs(self) -> dict[int, Any]:
        """By uid, with an array for each output too."""
        from ..gpu.measure.inputs import example_arrays, pygraph_tuning_inputs

        graph = self._described
        pygraph_tuning_inputs(graph, {}, self._device)  # refuses what cannot be random
        with self._device.current():
            outputs = [cupy_library().maker(tensor)() for tensor in graph.outputs]
        arrays = example_arrays(graph, self._device) + outputs
        return {graph.uids[tensor.name]: array for tensor, array in zip(graph.inputs + graph.outputs, arrays)}
