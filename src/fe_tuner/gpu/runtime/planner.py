"""Turns Programs into Executables: by building them, or from what was stored."""

import contextlib
import logging
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, ClassVar

from ...cache.entry import Entry
from ...candidates import all_sources
from ...candidates.forms.exact_product import exact_program
from ...candidates.forms.fusion import split_program
from ...errors import ArgumentError, Error, NoPlanError
from ...fusion import to_cudnn
from ...ops import Computation, Graph, describe
from ...ops.conv.graph import Convolution
from ...ops.kernel import Kernel
from ...ops.matmul.graph import Matmul
from ...ops.product import Product
from ...ops.pygraph import UserGraph
from ...program import CudnnStep, Program, framed
from ...program.framing import in_place
from ...search.bench import Outcome, Trial, no_plan_error
from ...search.options import Restrictions
from ..system.device import Device, open_device
from .catalog import Catalog, Exported, GraphCatalog, asking_cudnn, brief, forbidden_notes, step_of, uids_of
from .compiler import compile_kernel
from .executor import Executable, assemble, cudnn_launch, fast_cudnn_launch
from .step_kernels import Launch

log = logging.getLogger("fe_tuner")


class Failure(Error):
    """One candidate's fault, which the search records before it goes on."""

    def __init__(self, outcome: Outcome, reason: str, error: float | None = None) -> None:
        super().__init__(reason)
        self.outcome, self.error = outcome, error

    def trial(self, program: Program) -> Trial:
        return Trial(str(program), self.outcome, str(self), error=self.error)


class Planner(ABC):
    graph: Computation

    def __init__(self, device: Device, restrictions: Restrictions) -> None:
        self.device, self.restrictions = device, restrictions

    @abstractmethod
    def listed(self) -> list[Program]: ...

    @abstractmethod
    def _cudnn_plan(self, step: CudnnStep, blob: bytes) -> tuple[Launch, int]: ...

    def build(self, program: Program, blobs: Sequence[bytes] = ()) -> Executable:
        """Kernels come from their `blobs`, where they have one. cuDNN's plans are built anew."""
        blobs = blobs or [b""] * len(program.all_steps)
        if not self.restrictions.tf32 and any(kernel.tf32 for kernel in program.kernels):
            raise Failure("excluded", "it uses TF32")
        with self.device.planning():
            try:
                executable = assemble(self.device, self.graph, program, blobs, self._cudnn_plan)
            except Exception as error:  # the frontend's engines raise many types, and one must not end the search
                if re.search("deselect", str(error), re.IGNORECASE):
                    raise Failure("excluded", "its numerical notes or a filter rule it out") from error
                raise Failure("build", brief(error)) from error
        if reason := self.restrictions.workspace_fault(executable.workspace_bytes):
            raise Failure("excluded", reason)
        return executable

    def first_guess(self) -> tuple[Program, Executable]:
        """The first listed plan that builds. It is neither run nor checked."""
        trials = []
        for program in self.listed():
            try:
                return program, self.build(program)
            except Failure as failure:
                trials.append(failure.trial(program))
        raise no_plan_error(describe(self.graph.problem), trials)


class GraphPlanner(Planner):
    graph: Graph

    def __init__(self, graph: Graph, device: Device, restrictions: Restrictions) -> None:
        super().__init__(device, restrictions)
        self.graph = graph
        self._catalogs: dict[Graph, GraphCatalog] = {}
        self.precompiled: dict[CudnnStep, Exported | str] = {}  # what `precompile` gave

    def catalog(self, inner: Graph | None) -> GraphCatalog:
        """The catalog of a form's inner graph, or of the graph itself."""
        graph = inner or self.graph
        if graph not in self._catalogs or self._catalogs[graph].full:
            self._catalogs[graph] = GraphCatalog(self.device, graph, self.restrictions)
        return self._catalogs[graph]

    def listed(self) -> list[Program]:
        """cuDNN's list, after any first guess of our own."""
        gpu, software, _ = self.device.platform
        for need in self.graph.needs:
            if fault := need.unmet(gpu.capability, software.cudnn):
                raise NoPlanError(f"{self.graph!r} cannot run on {gpu.model}: {fault}")
        request = self.graph.plain, gpu, self.restrictions
        own = self._framed(source.first_guess(*request) for source in all_sources())
        try:
            lists = [self._listed_by_cudnn()] if self.graph.plain.is_in_cudnn else []
        except NoPlanError:
            if found := own or self._framed(source.last_resort(*request) for source in all_sources()):
                return found
            raise
        for program in in_place(self.graph):
            with contextlib.suppress(NoPlanError):
                lists.append(self._with_each_plan(program))
        return own + _in_turns(*lists)

    def _framed(self, programs: Iterable[Program | None]) -> list[Program]:
        return [framed(self.graph, program) for program in programs if program]

    def _listed_by_cudnn(self) -> list[Program]:
        """For a fused graph, every third plan is the bare product with a kernel after it.

        For a depthwise one those lead, since cuDNN's fused engines take up to 20 times as long. An exact float32
        matrix product gets a convolution's list.
        """
        is_exact = self.graph.dtype == "float32" and not self.restrictions.tf32
        if isinstance(graph := self.graph.plain, Matmul) and is_exact and self.restrictions.forms:
            return self._with_each_plan(framed(self.graph, exact_program(graph)))
        plain, split = framed(self.graph, Program.plain(graph, CudnnStep(0))), split_program(self.graph)
        if not split:
            return self._with_each_plan(plain)
        bare, fused = self._with_each_plan(split), []
        if isinstance(graph, Product) and not to_cudnn.is_safe(graph.epilogue):
            return bare
        with contextlib.suppress(NoPlanError):
            fused = self._with_each_plan(plain)
        depthwise = isinstance(graph, Convolution) and graph.is_depthwise
        major, minor = (bare, fused) if depthwise else (fused, bare)
        return _in_turns(major[::2], major[1::2], minor)

    def _with_each_plan(self, program: Program) -> list[Program]:
        return [program.with_plan(step) for step in self.catalog(program.cudnn_step.graph).listed()]

    def _cudnn_plan(self, step: CudnnStep, blob: bytes) -> tuple[Launch, int]:
        if step not in self.precompiled:
            return self.catalog(step.graph).plan(step)
        if isinstance(exported := self.precompiled[step], str):
            raise ValueError(exported)
        return _deserialize_step(self.device, step.graph or self.graph, exported.blob)

    def export(self, program: Program) -> tuple[tuple[bytes, ...], Exported]:
        """A blob for each step, and what the steps are like together."""
        capability, blobs = self.device.platform.gpu.capability, []
        plans: dict[object, Exported] = {}
        for step in program.all_steps:
            if isinstance(step, Kernel):
                blobs.append(compile_kernel(step, capability))
                continue
            if (plan := step._replace(operands=())) not in plans:
                plans[plan] = self._export_step(step)
            blobs.append(plans[plan].blob)
        tf32 = any(plan.tf32 for plan in plans.values()) or any(kernel.tf32 for kernel in program.kernels)
        return tuple(blobs), Exported(b"", all(plan.deterministic for plan in plans.values()), tf32)

    def _export_step(self, step: CudnnStep) -> Exported:
        exported = self.precompiled.get(step)
        if not isinstance(exported, Exported):
            exported = self.catalog(step.graph).export(step)
            del self._catalogs[step.graph or self.graph]  # it has more filters now
        return exported


def _in_turns(*lists: list[Program]) -> list[Program]:
    return [program for turn in zip_longest(*lists) for program in turn if program]


def precompile(ordinal: int, graph: Graph, restrictions: Restrictions, step: CudnnStep) -> Exported | str:
    """Build a plan for another process. Returns it, or why it cannot be built."""
    device = open_device(ordinal)
    try:
        return GraphCatalog(device, step.graph or graph, restrictions).export(step)
    except (*device.faults, NoPlanError) as error:
        return brief(error)


class UserPlanner(Planner):
    """Plans the user's own pygraph in place, and never deserializes into it.

    Building a program also makes it the plan that the pygraph's own `execute` runs.
    """

    graph: UserGraph
    _own_filters: ClassVar[weakref.WeakKeyDictionary[Any, frozenset[Any]]] = weakref.WeakKeyDictionary()

    def __init__(self, pygraph: Any, device: Device, restrictions: Restrictions) -> None:
        super().__init__(device, restrictions)
        if not pygraph.nodes:
            raise ArgumentError("the pygraph has no operations; one that was deserialized cannot be tuned")
        with asking_cudnn(device, "the pygraph"):
            if not pygraph.plans:
                pygraph.build_operation_graph()
                pygraph.create_execution_plans([device.cudnn.heur_mode.A, device.cudnn.heur_mode.FALLBACK])
        self.graph = UserGraph(pygraph, self._own_filters.get(pygraph, frozenset()))
        self._catalog = Catalog(device, pygraph)
        for index in range(pygraph.get_execution_plan_count()):
            with contextlib.suppress(NotImplementedError):  # OPENSOURCE plans have no engine and knobs
                self._catalog.indices.setdefault(step_of(*pygraph.get_engine_and_knobs_at_index(index)), index)
        self._listed = [Program((step,)) for step in self._catalog.indices]

    def restrict(self, restrictions: Restrictions) -> None:
        """Add the filters for these restrictions. They cannot be taken off, so those of earlier requests stay."""
        self.restrictions, pygraph = restrictions, self.graph.pygraph
        notes = forbidden_notes(self.device, restrictions)
        pygraph.deselect_numeric_notes(notes)
        earlier = self._own_filters.get(pygraph, frozenset())
        self._own_filters[pygraph] = earlier | {("numerical", note, False) for note in notes}

    def listed(self) -> list[Program]:
        return self._listed

    def _cudnn_plan(self, step: CudnnStep, blob: bytes) -> tuple[Launch, int]:
        graph, index = self.graph, self._catalog.select(step)
        uids = [graph.uids[tensor.name] for tensor in graph.inputs + graph.outputs]
        launch = cudnn_launch(self.device, graph.pygraph, index, uids)
        return launch, graph.pygraph.get_workspace_size_plan_at_index(index)


def _deserialize_step(device: Device, graph: Graph, blob: bytes) -> tuple[Launch, int]:
    pygraph = device.cudnn.pygraph(handle=device.handle)
    pygraph.deserialize(device.handle, blob, run_warmup=False)
    return fast_cudnn_launch(device, pygraph, None, uids_of(graph)), pygraph.get_workspace_size()


def deserialize(graph: Graph, device: Device, program: Program, blobs: tuple[bytes, ...]) -> Executable:
    """Load stored plans, with no heuristics or compilation. Raises one of `Device.faults` if a blob will not load."""
    with device.planning():
        return assemble(
            device, graph, program, blobs, lambda step, blob: _deserialize_step(device, step.graph or graph, blob)
        )


def load_entry(graph: Graph, device: Device, entry: Entry) -> Executable:
    """Deserialize an entry's plan, or else rebuild it. Raises Failure if neither works."""
    program, blobs = entry.result.program, entry.result.built.blobs
    if all(blob for step, blob in zip(program.steps, blobs) if isinstance(step, CudnnStep)):
        try:
            return deserialize(graph, device, program, blobs)
        except device.faults as error:
            log.warning("the stored plan for %r does not load (%s); rebuilding %s", graph, brief(error), program)
    return GraphPlanner(graph, device, entry.restrictions).build(program, blobs)
