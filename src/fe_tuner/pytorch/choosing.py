"""Chooses between a stored plan and PyTorch, for each graph."""

import threading
from typing import NamedTuple

import torch

from ..cache import Store
from ..cache.choose import Miss
from ..errors import CacheMiss, NoPlanError
from ..gpu.device import open_device
from ..gpu.planner import Failure
from ..ops import Graph
from ..plan import GraphPlan
from ..search.options import Options
from ..subjects import GraphSubject
from .calls import Call
from .comparing import comparison
from .switches import numerics

ON_MISS = {name: name for name in ("pytorch", "tune", "error")}

# A convolution's plan wins a tie, since it costs the host less and needs no search. Attention's costs it no less.
TIE = 1.02


class Choice(NamedTuple):
    plan: GraphPlan | None
    reason: str
    time_us: float = 0.0  # on the side that was chosen, where both were timed
    saved_us: float = 0.0
    miss: CacheMiss | None = None  # to raise if the pass is ever run


Requests = tuple[tuple[Graph, Options], ...]


class Chooser:
    def __init__(self, options: Options, store: Store, on_miss: str) -> None:
        self._options, self._store, self._on_miss = options, store, on_miss
        self._made: dict[tuple[Requests, int, bool], list[Choice]] = {}
        self._lock = threading.Lock()

    def choices(self, call: Call, capturing: bool, compiled: bool) -> dict[str, Choice]:
        """By pass. Attention's go together, since one side's backward pass cannot follow the other's forward one."""
        groups = [call.graphs] if call.function.op == "sdpa" else [{name: g} for name, g in call.graphs.items()]
        choices: dict[str, Choice] = {}
        for group in groups:
            requests = tuple((graph, numerics().restrict(self._options, graph)) for graph in group.values())
            choices |= zip(group, self._remembered(requests, call.device.index, capturing, compiled))
        return choices

    def _remembered(self, requests: Requests, ordinal: int, capturing: bool, compiled: bool) -> list[Choice]:
        with self._lock:
            if (requests, ordinal, compiled) in self._made:
                return self._made[requests, ordinal, compiled]
            # Shapes may change with every call, so a plain miss must be quick, and leave nothing behind.
            if self._on_miss == "pytorch" and not all(self._store.paths(graph.key) for graph, _ in requests):
                return [Choice(None, "no stored plan")] * len(requests)
            if capturing:  # which choosing would break
                return [Choice(None, "it was captured in a CUDA graph before it had run once")] * len(requests)
            choices = self._choose(requests, ordinal, compiled)
            if isinstance(choices, Choice):
                choices = [choices] * len(requests)
            if not choices[0].miss:  # the user may yet tune it
                self._made[requests, ordinal, compiled] = choices
            return choices

    def _choose(self, requests: Requests, ordinal: int, compiled: bool) -> list[Choice] | Choice:
        device = open_device(ordinal)
        device.start_cublas()
        subjects, entries = [GraphSubject(*request, device, self._store, "error") for request in requests], []
        try:
            for subject in subjects:
                entry = subject.entry()
                if isinstance(entry, Miss) and self._on_miss == "tune":
                    entry = subject.searched().entry
                if isinstance(entry, Miss):
                    miss = CacheMiss(f"no stored plan for {subject.label}: {entry.reason}")
                    return Choice(None, entry.reason, miss=miss if self._on_miss == "error" else None)
                if caveat := entry.result.known_fault:
                    return Choice(None, caveat)
                entries.append(entry)
            times = [comparison(subject, entry, compiled) for subject, entry in zip(subjects, entries)]
        except (NoPlanError, Failure, torch.OutOfMemoryError) as error:
            return Choice(None, " ".join(str(error).split()))
        ratio = sum(time.plan_us for time in times) / sum(time.peer_us for time in times)
        wins = ratio <= (1 / TIE if subjects[0].graph.op == "sdpa" else TIE)
        choices = []
        for subject, entry, (_, plan_us, pytorch_us) in zip(subjects, entries, times):
            plan = subject.stored(entry) if wins else None
            if isinstance(plan, Miss):
                return Choice(None, plan.reason)
            assert plan is None or isinstance(plan, GraphPlan)
            reason = f"the plan takes {plan_us:.1f} us, and PyTorch {pytorch_us:.1f}"
            time_us = plan_us if plan else pytorch_us
            choices.append(Choice(plan, reason, time_us, pytorch_us - time_us))
        return choices
