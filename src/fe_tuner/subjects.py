"""The two things that can be tuned, a builder's graph and a user's pygraph, behind one interface."""

import contextlib
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from .cache import Store
from .cache.choose import Miss, look_up
from .cache.entry import Entry
from .errors import ArgumentError, CacheMiss, NoPlanError
from .forms.program import CudnnStep, Program
from .gpu.catalog import uids_of
from .gpu.device import Device, open_device
from .gpu.executor import Executable
from .gpu.planner import Failure, GraphPlanner, Planner, UserPlanner, load_entry
from .gpu.warming import load_kernels
from .ops import Computation, Graph, describe
from .plan import GraphPlan, Plan, PygraphPlan, Source
from .search.bench import Bench
from .search.options import Options
from .tuning import Tuned, searched, stored_or_searched

log = logging.getLogger("fe_tuner")

ON_MISS = {name: name for name in ("heuristic", "tune", "error")}


class Subject(ABC):
    """One request: what to compute, with which options, where, and from which cache."""

    graph: Computation
    storable = True

    def __init__(self, options: Options, device: Device, store: Store, on_miss: str, name: str) -> None:
        self.options, self.device, self.store = options.applied_to(self.graph), device, store
        self.on_miss, self.name = on_miss, name

    @abstractmethod
    def _planner(self) -> Planner: ...

    @abstractmethod
    def _given(self, inputs: Any) -> Mapping[str, Any]: ...

    @abstractmethod
    def _open_bench(self, given: Mapping[str, Any]) -> contextlib.AbstractContextManager[Bench]: ...

    @abstractmethod
    def _load(self, entry: Entry) -> Executable: ...

    @abstractmethod
    def _plan(self, program: Program, executable: Executable, source: Source, entry: Entry | None) -> Plan: ...

    @property
    def label(self) -> str:
        return self.name or describe(self.graph.problem)

    def entry(self) -> Entry | Miss:
        if not self.storable:
            return Miss("the graph cannot be keyed")
        return look_up(self.store, self.graph, self.device.platform, self.options.restrictions)

    def stored(self, found: Entry | Miss | None = None) -> Plan | Miss:
        """`found` is what `entry` gave, if it has been called."""
        found = found or self.entry()
        return found if isinstance(found, Miss) else self._serve(found, "cache")

    def _serve(self, entry: Entry, source: Source) -> Plan | Miss:
        try:
            return self._plan(entry.result.program, self._load(entry), source, entry)
        except Failure as failure:
            return Miss(f"the stored plan, {entry.result.program}, cannot be built: {failure}")

    def searched(self, inputs: Any = None, force: bool = False) -> Tuned:
        def bench() -> contextlib.AbstractContextManager[Bench]:
            return self._open_bench(self._given({} if inputs is None else inputs))

        if inputs is not None:
            self._given(inputs)  # a mistake in them must not depend on the cache to be seen
        options, platform = self.options._replace(force=force or self.options.force), self.device.platform
        if self.storable:
            return stored_or_searched(self.graph, options, platform, bench, self.store, self.name)
        return Tuned(searched(self.graph, options, platform, bench, self.name), fresh=True, stored=False)

    def tuned(self, inputs: Any = None, force: bool = False) -> Plan:
        entry, fresh, _ = self.searched(inputs, force)
        plan = self._serve(entry, "tuned" if fresh else "cache")
        if isinstance(plan, Plan):
            return plan
        if fresh:
            raise NoPlanError(f"{self.label}: {plan.reason}")
        log.warning("tuning %s again: %s", self.label, plan.reason)
        return self.tuned(inputs, force=True)

    def in_place_of_a_miss(self) -> Plan:
        if self.on_miss == "tune":
            return self.tuned()
        return self._plan(*self._planner().first_guess(), "heuristic", None)

    def handle(self, miss: Miss) -> Plan:
        message = f"no stored plan for {self.label}: {miss.reason}"
        if self.on_miss == "error":
            raise CacheMiss(message)
        if self.on_miss == "heuristic":
            log.warning("%s. Using cuDNN's first guess, unchecked", message)
        return self.in_place_of_a_miss()


class GraphSubject(Subject):
    graph: Graph

    def __init__(
        self, graph: Graph, options: Options, device: Device, store: Store, on_miss: str, name: str = ""
    ) -> None:
        self.graph = graph
        super().__init__(options, device, store, on_miss, name)

    def _planner(self) -> Planner:
        return GraphPlanner(self.graph, self.device, self.options.restrictions)

    def _given(self, inputs: Any) -> Mapping[str, Any]:
        from .gpu.inputs import graph_inputs

        return graph_inputs(self.graph, inputs, self.device)

    def _open_bench(self, given: Mapping[str, Any]) -> contextlib.AbstractContextManager[Bench]:
        from .benches import open_gpu_bench

        return open_gpu_bench(self.device, self.graph, self.options, given)

    def _load(self, entry: Entry) -> Executable:
        return load_entry(self.graph, self.device, entry)

    def _plan(self, program: Program, executable: Executable, source: Source, entry: Entry | None) -> Plan:
        def elsewhere(ordinal: int) -> Plan:
            options = self.options._replace(force=False)
            there = GraphSubject(self.graph, options, open_device(ordinal), self.store, self.on_miss, self.name)
            if entry and there.device.platform == self.device.platform:
                found = there._serve(entry, source)
            else:
                found = there.stored()
            return there.handle(found) if isinstance(found, Miss) else found

        executable.warm_up()
        return GraphPlan(self.graph, program, executable, source, entry, elsewhere)


class PygraphSubject(Subject):
    def __init__(self, pygraph: Any, options: Options, device: Device, store: Store, on_miss: str) -> None:
        self._own = UserPlanner(pygraph, device, options.restrictions)
        self.graph = self._own.graph
        super().__init__(options, device, store, on_miss, "")
        self._own.restrict(self.options.restrictions)
        if unkeyable := self._own.graph.unkeyable:
            self.storable = False
            log.warning("plans for %s are not stored, because it cannot be keyed: %s", self.label, unkeyable[0])

    def _planner(self) -> Planner:
        return self._own

    def _given(self, inputs: Any) -> Mapping[str, Any]:
        from .gpu.inputs import pygraph_tuning_inputs

        return pygraph_tuning_inputs(self._own.graph, inputs, self.device)

    def _open_bench(self, given: Mapping[str, Any]) -> contextlib.AbstractContextManager[Bench]:
        from .gpu.bench import open_bench

        return open_bench(self._own, self.options, given)

    def _load(self, entry: Entry) -> Executable:
        return self._own.build(entry.result.program)

    def _plan(self, program: Program, executable: Executable, source: Source, entry: Entry | None) -> Plan:
        return PygraphPlan(self._own.graph, program, executable, source, entry)


def stored_plans(subjects: Sequence[GraphSubject]) -> list[Plan | Miss]:
    """For subjects on one device. This is quicker than asking each in turn."""
    entries = [subject.entry() for subject in subjects]
    serialized = (
        (blob, len(uids_of(step.graph or subject.graph)))
        for subject, entry in zip(subjects, entries)
        if isinstance(entry, Entry)
        for step, blob in zip(entry.result.program.steps, entry.result.built.blobs)
        if isinstance(step, CudnnStep)
    )
    load_kernels(subjects[0].device, serialized)
    return [subject.stored(entry) for subject, entry in zip(subjects, entries)]


def subject_for(graph: Any, options: Options, device: Any, store: Store, on_miss: str) -> Subject:
    if isinstance(graph, Graph):
        return GraphSubject(graph, options, open_device(device), store, on_miss)
    if not isinstance(graph, getattr(sys.modules.get("cudnn"), "pygraph", ())):
        raise ArgumentError(
            f"graph must come from a builder such as fe_tuner.conv, or be a cudnn.pygraph, not {graph!r}"
        )
    handle = getattr(graph, "_handle", None)
    if device is None and handle is not None:
        device = handle.device.ordinal
    return PygraphSubject(graph, options, open_device(device), store, on_miss)
