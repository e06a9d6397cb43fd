"""Lists, builds, serializes and loads cuDNN's plans."""

import contextlib
import logging
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from ..cache.entry import Entry
from ..errors import ArgumentError, Error, NoPlanError
from ..forms.program import CudnnStep, Program
from ..ops import Computation, Graph, describe
from ..ops.pygraph import UserGraph
from ..search.bench import Outcome, Trial
from ..search.options import Restrictions
from ..search.search import no_plan_error
from .device import Device
from .executor import Executable, Launch, compile_cubin, cudnn_launch, fast_cudnn_launch, kernel_launch

log = logging.getLogger("fe_tuner")


class Failure(Error):
    """One candidate's fault, which the search records before it goes on."""

    def __init__(self, outcome: Outcome, reason: str, error: float | None = None) -> None:
        super().__init__(reason)
        self.outcome, self.error = outcome, error

    def trial(self, program: Program) -> Trial:
        return Trial(str(program), self.outcome, str(self), error=self.error)


def brief(error: BaseException) -> str:
    """The frontend's messages run to many lines of source code and paths."""
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-250:]}"


class Planner(ABC):
    """The plans of one pygraph."""

    graph: Computation
    pygraph: Any

    def __init__(self, device: Device, restrictions: Restrictions) -> None:
        self.device, self.restrictions = device, restrictions
        self._indices: dict[CudnnStep, int] = {}

    @abstractmethod
    def listed(self) -> list[Program]: ...

    @abstractmethod
    def _launch(self, index: int) -> Launch: ...

    def _forbidden_notes(self) -> list[Any]:
        notes = self.device.cudnn.numerical_note
        forbidden = [notes.NONDETERMINISTIC] * self.restrictions.deterministic
        return forbidden + [notes.TENSOR_CORE] * (not self.restrictions.tf32)

    def build(self, program: Program) -> Executable:
        """Also makes the program's plan the pygraph's selected one."""
        launches, workspace_bytes = [], 0
        with self.device.planning():
            try:
                for step in program.steps:
                    if isinstance(step, CudnnStep):
                        index = self._build_step(step)
                        workspace_bytes = max(workspace_bytes, self.pygraph.get_workspace_size_plan_at_index(index))
                        launches.append(self._launch(index))
                    else:
                        launches.append(kernel_launch(self.device, self.graph, step))
            except Exception as error:  # the frontend's engines raise many types, and one must not end the search
                if re.search("deselect", str(error), re.IGNORECASE):
                    raise Failure("excluded", "its numerical notes or a filter rule it out") from error
                raise Failure("build", brief(error)) from error
        if reason := self.restrictions.workspace_fault(workspace_bytes):
            raise Failure("excluded", reason)
        return Executable(self.device, launches, workspace_bytes)

    def _build_step(self, step: CudnnStep) -> int:
        if step not in self._indices:
            knobs = {getattr(self.device.cudnn.knob_type, name): value for name, value in step.knobs}
            self.pygraph.create_execution_plan(step.engine, knobs)
            self._indices[step] = self.pygraph.get_execution_plan_count() - 1
        self.pygraph.build_plan_at_index(self._indices[step])
        return self._indices[step]

    def first_guess(self) -> tuple[Program, Executable]:
        """The first listed plan that builds. It is neither run nor checked."""
        trials = []
        for program in self.listed():
            try:
                return program, self.build(program)
            except Failure as failure:
                trials.append(failure.trial(program))
        raise no_plan_error(describe(self.graph.problem), trials)

    @contextlib.contextmanager
    def _asking_cudnn(self, label: str) -> Iterator[Any]:
        with self.device.planning() as handle:
            try:
                yield handle
            except (self.device.cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
                gpu, software, _ = self.device.platform
                raise NoPlanError(f"cuDNN {software.cudnn} on {gpu.model} refuses {label}: {brief(error)}") from error


def _step(engine: int, knobs: dict[Any, int] | None) -> CudnnStep:
    return CudnnStep.of(int(engine), {knob.name: int(value) for knob, value in (knobs or {}).items()})


def _uids(graph: Graph) -> range:
    return range(1, len(graph.inputs + graph.outputs) + 1)


class GraphPlanner(Planner):
    """For a builder's graph. Only cuDNN's own engines count: those written in Python need PyTorch to load."""

    graph: Graph

    def __init__(self, graph: Graph, device: Device, restrictions: Restrictions) -> None:
        super().__init__(device, restrictions)
        self.graph = graph
        with self._asking_cudnn(repr(graph)) as handle:
            self.pygraph = graph.to_cudnn(handle, deterministic=restrictions.deterministic)
            self.pygraph.validate()
            self.pygraph.build_operation_graph()
            # Rounding float32 inputs to float16 would pass the check, and overflow on large values.
            down_converting = device.cudnn.numerical_note.DOWN_CONVERT_INPUTS
            self.pygraph.deselect_numeric_notes([down_converting, *self._forbidden_notes()])

    def listed(self) -> list[Program]:
        with self._asking_cudnn(repr(self.graph)):
            entries = self.pygraph.backend_plan_entries()  # heuristic A, then the fallbacks
            if not entries:
                self.pygraph.create_execution_plans()  # raises with cuDNN's reason
        # An entry with no position in cuDNN's list only delegates, and cannot be stored.
        steps = [_step(entry.engine_id, entry.knobs) for entry in entries if entry.cpp_index is not None]
        return [Program.plain(self.graph, step) for step in steps]

    def _launch(self, index: int) -> Launch:
        return fast_cudnn_launch(self.device, self.pygraph, index, _uids(self.graph))

    def serialize(self, program: Program) -> tuple[bytes, ...]:
        blobs = []
        with self.device.planning():
            for step in program.steps:
                if isinstance(step, CudnnStep):
                    self._build_step(step)
                    blobs.append(self.pygraph.serialize(as_bytes=True))
                else:
                    blobs.append(compile_cubin(step.source, self.device.platform.gpu.capability))
        return tuple(blobs)

    def lacks_note(self, program: Program, note: str) -> bool:
        """Notes cannot be read, only filtered on, and the filter stays: ask this last."""
        self.pygraph.deselect_numeric_notes([getattr(self.device.cudnn.numerical_note, note)])
        try:
            self.build(program)
        except Failure:
            return False
        return True


class UserPlanner(Planner):
    """For the user's own pygraph, which is planned in place and never deserialized into."""

    graph: UserGraph
    _own_filters: ClassVar[weakref.WeakKeyDictionary[Any, frozenset[Any]]] = weakref.WeakKeyDictionary()

    def __init__(self, pygraph: Any, device: Device, restrictions: Restrictions) -> None:
        super().__init__(device, restrictions)
        self.pygraph = pygraph
        if not pygraph.nodes:
            raise ArgumentError("the pygraph has no operations; one that was deserialized cannot be tuned")
        with self._asking_cudnn("the pygraph"):
            if not pygraph.plans:
                pygraph.build_operation_graph()
                pygraph.create_execution_plans([device.cudnn.heur_mode.A, device.cudnn.heur_mode.FALLBACK])
        self.graph = UserGraph(pygraph, self._own_filters.get(pygraph, frozenset()))
        for index in range(pygraph.get_execution_plan_count()):
            with contextlib.suppress(NotImplementedError):  # OPENSOURCE plans have no engine and knobs
                self._indices.setdefault(_step(*pygraph.get_engine_and_knobs_at_index(index)), index)
        self._listed = [Program((step,)) for step in self._indices]

    def restrict(self, restrictions: Restrictions) -> None:
        """A filter cannot be taken off a pygraph, so one from an earlier request stays."""
        self.restrictions = restrictions
        notes = self._forbidden_notes()
        self.pygraph.deselect_numeric_notes(notes)
        earlier = self._own_filters.get(self.pygraph, frozenset())
        self._own_filters[self.pygraph] = earlier | {("numerical", note, False) for note in notes}

    def listed(self) -> list[Program]:
        return self._listed

    def _launch(self, index: int) -> Launch:
        uids = [self.graph.uids[tensor.name] for tensor in self.graph.inputs + self.graph.outputs]
        return cudnn_launch(self.device, self.pygraph, index, uids)


def deserialize(graph: Graph, device: Device, program: Program, blobs: tuple[bytes, ...]) -> Executable:
    """No heuristics and no compilation. Raises RuntimeError or ValueError if a blob will not load."""
    launches, workspace_bytes = [], 0
    with device.planning() as handle:
        for step, blob in zip(program.steps, blobs, strict=True):
            if isinstance(step, CudnnStep):
                pygraph = device.cudnn.pygraph(handle=handle)
                pygraph.deserialize(handle, blob, run_warmup=False)
                workspace_bytes = max(workspace_bytes, pygraph.get_workspace_size())
                launches.append(fast_cudnn_launch(device, pygraph, None, _uids(graph)))
            else:
                launches.append(kernel_launch(device, graph, step, blob))
    return Executable(device, launches, workspace_bytes)


def load_entry(graph: Graph, device: Device, entry: Entry) -> Executable:
    """Raises Failure if the plan can be neither deserialized nor rebuilt."""
    program, blobs = entry.result.program, entry.result.built.blobs
    if all(blobs):
        try:
            return deserialize(graph, device, program, blobs)
        except (device.cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            log.warning("the stored plan for %r does not load (%s); rebuilding %s", graph, brief(error), program)
    return GraphPlanner(graph, device, entry.restrictions).build(program)
