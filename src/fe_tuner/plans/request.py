"""A request for a plan: what to compute, with which options, on which GPU, and from which cache."""

import contextlib
import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..cache import Store
from ..cache.choose import Miss, covering, look_up
from ..cache.entry import Entry
from ..errors import ArgumentError, CacheMiss, NoPlanError, SetupError
from ..gpu.runtime.catalog import uids_of
from ..gpu.runtime.executor import Executable
from ..gpu.runtime.planner import Failure, UserPlanner, load_entry
from ..gpu.runtime.warming import load_kernels
from ..gpu.system import driver
from ..gpu.system.device import Device, open_device
from ..ops import Graph, describe
from ..program import CudnnStep, Program
from ..search.bench import Bench
from ..search.options import Options
from .plan import GraphPlan, Origin, Plan, PygraphPlan
from .tuning import Tuned, searched, stored_or_searched

log = logging.getLogger("fe_tuner")

ON_MISS = {name: name for name in ("heuristic", "nearest", "tune", "error")}


class Request:
    """Looks up, searches for and loads the plan of a builder's graph."""

    storable = True

    def __init__(
        self, graph: Any, options: Options, device: Device, store: Store, on_miss: str = "heuristic", name: str = ""
    ) -> None:
        self.graph, self._as_given = graph.anonymous, graph
        self.options, self.device, self.store = options.applied_to(graph), device, store
        self.on_miss, self.name = on_miss, name

    @property
    def label(self) -> str:
        return self.name or describe(self.graph.problem)

    def look_up(self) -> Entry | Miss:
        if not self.storable:
            return Miss("the graph cannot be keyed")
        return look_up(self.store, self.graph, self.device.platform, self.options.restrictions)

    def load(self, found: Entry | Miss, origin: Origin = "cache") -> Plan | Miss:
        """The plan of an entry. It is a miss if it can be neither deserialized nor rebuilt."""
        if isinstance(found, Miss):
            return found
        try:
            return self._plan(found.result.program, self._executable(found), origin, found)
        except Failure as failure:
            return Miss(f"the stored plan, {found.result.program}, cannot be built: {failure}")

    def stored_or_searched(self, inputs: Any = None, **changes: Any) -> Tuned:
        """The entry of a stored search that looked as hard, or else of a new one. `changes` replace options."""
        if inputs is not None:
            self._given(inputs)  # a mistake in them must not depend on the cache to be seen
        options, platform = self.options._replace(**changes), self.device.platform
        here, in_worker = (functools.partial(self._open_bench, options, inputs, apart) for apart in (False, True))
        if self.storable:
            return stored_or_searched(self.graph, options, platform, here, self.store, self.name, in_worker)
        return Tuned(searched(self.graph, options, platform, here, self.name), fresh=True, stored=False)

    def in_place_of_a_miss(self) -> Tuned:
        """The search that `on_miss` asks for, if it is "tune" or "nearest"."""
        if self.on_miss == "tune":
            return self.stored_or_searched()
        try:
            return self.stored_or_searched(search="nearest", limit=1, budget=None)
        except (NoPlanError, SetupError) as error:  # a worker may lack the memory for its own CUDA context
            log.warning("trying only the first guess for %s: %s", self.label, error)
            return self.stored_or_searched(search="heuristic", limit=1, budget=None)

    def load_winner(self, tuned: Tuned, inputs: Any = None) -> Plan:
        """The winner's plan. If a stored one no longer loads, the graph is searched again."""
        plan = self.load(tuned.entry, "tuned" if tuned.fresh else "cache")
        if isinstance(plan, Plan):
            return plan
        if tuned.fresh:
            raise NoPlanError(f"{self.label}: {plan.reason}")
        log.warning("tuning %s again: %s", self.label, plan.reason)
        return self.load_winner(self.stored_or_searched(inputs, force=True), inputs)

    def report(self, miss: Miss) -> None:
        """Raise or warn, as `on_miss` says."""
        message = f"no stored plan for {self.label}: {miss.reason}"
        if self.on_miss == "error":
            raise CacheMiss(message)
        if self.on_miss == "heuristic":
            log.warning("%s. Using the first guess that passes the check", message)

    def fallback(self) -> Plan:
        """The plan that `on_miss` asks for."""
        if self.on_miss != "heuristic":
            return self.load_winner(self.in_place_of_a_miss())
        return self._first_guess()

    def _first_guess(self) -> Plan:
        """The first listed plan that is right. It is not stored, so that the graph still counts as a miss."""
        options = self.options._replace(search="heuristic", limit=1, budget=None)
        opener = functools.partial(self._open_bench, options, None, False)
        plan = self.load(searched(self.graph, options, self.device.platform, opener, self.name), "heuristic")
        if isinstance(plan, Miss):
            raise NoPlanError(f"{self.label}: {plan.reason}")
        return plan

    def _given(self, inputs: Any) -> Mapping[str, Any]:
        from ..gpu.measure.inputs import graph_inputs

        return graph_inputs(self._as_given, {} if inputs is None else inputs, self.device)

    def _open_bench(self, options: Options, inputs: Any, in_worker: bool) -> contextlib.AbstractContextManager[Bench]:
        from ..workers.remote_gpu import open_gpu_bench

        return open_gpu_bench(self.device, self.graph, options, self._given(inputs), in_worker)

    def _executable(self, entry: Entry) -> Executable:
        return load_entry(self.graph, self.device, entry)

    def _plan(self, program: Program, executable: Executable, origin: Origin, entry: Entry | None) -> Plan:
        def on_other_gpu(ordinal: int) -> Plan:
            options = self.options._replace(force=False)
            there = Request(self._as_given, options, open_device(ordinal), self.store, self.on_miss, self.name)
            alike = there.device.platform == self.device.platform
            found = there.load(entry, origin) if entry and alike else there.load(there.look_up())
            if isinstance(found, Plan):
                return found
            there.report(found)
            return there.fallback()

        executable.warm_up()
        return GraphPlan(self._as_given, program, executable, origin, entry, on_other_gpu)


class PygraphRequest(Request):
    """The same for the user's own pygraph, which is planned in place."""

    def __init__(self, pygraph: Any, options: Options, device: Device, store: Store, on_miss: str) -> None:
        self._own = UserPlanner(pygraph, device, options.restrictions)
        super().__init__(self._own.graph, options, device, store, on_miss)
        self._own.restrict(self.options.restrictions)
        if unkeyable := self.graph.unkeyable:
            self.storable = False
            log.warning("plans for %s are not stored, because it cannot be keyed: %s", self.label, unkeyable[0])

    def _first_guess(self) -> Plan:
        try:
            self._given(None)
        except ArgumentError as error:  # only its owner knows what such inputs may hold
            log.warning("the first guess for %s cannot be checked; tune can do that, and its %s", self.label, error)
            return self._plan(*self._own.first_guess(), "heuristic", None)
        return super()._first_guess()

    def _given(self, inputs: Any) -> Mapping[str, Any]:
        from ..gpu.measure.inputs import pygraph_tuning_inputs

        return pygraph_tuning_inputs(self.graph, {} if inputs is None else inputs, self.device)

    def _open_bench(self, options: Options, inputs: Any, in_worker: bool) -> contextlib.AbstractContextManager[Bench]:
        from ..gpu.measure.bench import open_bench
        from ..workers.remote_gpu import warn_of_other_processes

        warn_of_other_processes(self.device.ordinal)
        return open_bench(self._own, options, self._given(inputs))

    def stored_or_searched(self, inputs: Any = None, **changes: Any) -> Tuned:
        if driver.launches_block() and self.storable:  # a pygraph cannot escape into a worker
            options = self.options._replace(**changes)
            if entry := covering(self.store.entries(self.graph.key), self.graph, self.device.platform, options):
                return Tuned(entry, fresh=False)
            log.warning("CUDA_LAUNCH_BLOCKING spoils timings, so the plan for %s is not stored", self.label)
            self.storable = False
        return super().stored_or_searched(inputs, **changes)

    def _executable(self, entry: Entry) -> Executable:
        return self._own.build(entry.result.program)

    def _plan(self, program: Program, executable: Executable, origin: Origin, entry: Entry | None) -> Plan:
        return PygraphPlan(self.graph, program, executable, origin, entry)


def stored_plans(requests: Sequence[Request]) -> list[Plan | Miss]:
    """Load the stored plans of many requests for one device, with their kernels side by side."""
    entries = [request.look_up() for request in requests]
    serialized = (
        (blob, len(uids_of(step.graph or request.graph)))
        for request, entry in zip(requests, entries)
        if isinstance(entry, Entry)
        for step, blob in zip(entry.result.program.steps, entry.result.built.blobs)
        if isinstance(step, CudnnStep)
    )
    load_kernels(requests[0].device, serialized)
    return [request.load(entry) for request, entry in zip(requests, entries)]


def request_for(graph: Any, options: Options, device: Any, store: Store, on_miss: str = "heuristic") -> Request:
    if isinstance(graph, Graph):
        return Request(graph, options, open_device(device), store, on_miss)
    if not isinstance(graph, getattr(sys.modules.get("cudnn"), "pygraph", ())):
        raise ArgumentError(
            f"graph must come from a builder such as fe_tuner.conv, or be a cudnn.pygraph, not {graph!r}"
        )
    handle = getattr(graph, "_handle", None)
    if device is None and handle is not None:
        device = handle.device.ordinal
    return PygraphRequest(graph, options, open_device(device), store, on_miss)
