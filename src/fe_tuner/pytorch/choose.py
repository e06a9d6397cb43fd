"""Chooses between a stored plan and PyTorch, for each graph."""

import contextlib
import copy
import itertools
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..cache import Store
from ..cache.choose import Miss, is_up_to_date
from ..cache.entry import Comparison, Entry
from ..cache.nearest import nearest_entries
from ..errors import CacheMiss, NoPlanError
from ..gpu.runtime.planner import Failure
from ..gpu.system.device import open_device
from ..ops import Graph
from ..plans.plan import GraphPlan
from ..plans.request import Request
from ..search.options import Options
from ..workers import ahead
from ..workload.misses import record_misses
from .aten import Call
from .comparing import comparison
from .op import is_out_of_memory
from .peers import Peer
from .switches import restricted

log = logging.getLogger("fe_tuner")

ON_MISS = {name: name for name in ("pytorch", "nearest", "tune", "error")}

_AUTOGRAD_US = 100.0  # what autograd in Python costs the host for each call, over PyTorch's own
_HIDES_THE_HOST_US = 300.0  # a call that keeps the GPU busy for this long hides that cost
# A convolution's plan wins a tie, since it costs the host less than PyTorch's call. Attention's plan does not.
TIE = 1.02
_MOST_COUNTED = 4096


class Choice(NamedTuple):
    """Where one graph runs: on `plan`, or on PyTorch if that is None."""

    plan: GraphPlan | None
    reason: str
    time_us: float = 0.0  # on the side that was chosen, where both were timed
    saved_us: float = 0.0
    miss: CacheMiss | None = None  # to raise if the pass is ever run


def plans_win(op: str, times: Sequence[Comparison]) -> bool:
    """Whether plans beat PyTorch on passes that must all run on the same side."""
    ratio = sum(time.plan_us for time in times) / sum(time.peer_us for time in times)
    return ratio <= (1 / TIE if op == "sdpa" else TIE)


def pays_for_autograd(choices: Collection[Choice]) -> bool:
    """Whether a call's plans gain enough in eager training to make up for autograd in Python."""
    saved_us, busy_us = sum(choice.saved_us for choice in choices), sum(choice.time_us for choice in choices)
    hidden_gain = busy_us >= _HIDES_THE_HOST_US and busy_us + saved_us > TIE * busy_us
    return hidden_gain or saved_us > _AUTOGRAD_US or any(choice.miss for choice in choices)


Passes = tuple[tuple[Graph, Options], ...]

_listeners: list[Callable[[Graph, Choice], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[Graph, Choice], None]) -> Iterator[None]:
    """Call the listener with every choice, new or remembered."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


class Tally:
    """Counts a model's hits and misses in the cache, and logs them."""

    def __init__(self, location: object, misses_are_served: bool) -> None:
        self._location, self._level = location, logging.INFO if misses_are_served else logging.WARNING
        self._hits: set[Graph] = set()
        self._misses: dict[Graph, Miss] = {}
        self._logged_misses: int | None = None

    def count(self, graph: Graph, miss: Miss | None) -> None:
        if not miss:
            self._hits.add(graph)
        elif len(self._misses) < _MOST_COUNTED:
            self._misses.setdefault(graph, miss)

    def log_first_miss(self) -> None:
        """Log the first miss at once. Compiled code has no end of a forward at which to log the counts."""
        if self._misses and not self._logged_misses:
            graph, miss = next(iter(self._misses.items()))
            self._logged_misses = 1
            log.log(self._level, "%s misses %r: %s. summary(model) has every miss", self._location, graph, miss.reason)

    def log(self) -> None:
        """Log one line at first, and another whenever the misses have doubled, since shapes may never stop changing."""
        if self._logged_misses is None:
            if not (self._hits or self._misses):
                return
        elif len(self._misses) < max(1, 2 * self._logged_misses):
            return
        misses, self._logged_misses = list(self._misses.items()), len(self._misses)
        stale = sum(miss.stale for _, miss in misses)
        line = f"{self._location}: {len(self._hits)} hits, {len(misses) - stale} misses, {stale} stale"
        if misses:
            graph, miss = misses[-1]
            log.log(self._level, "%s, such as %r: %s. summary(model) has them all", line, graph, miss.reason)
        else:
            log.info("%s", line)


class Chooser:
    """Finds or tunes each graph's plan, times it against PyTorch, and remembers which won."""

    def __init__(self, options: Options, store: Store, on_miss: str, misses_file: Path | None = None) -> None:
        self._options, self._store, self._on_miss, self._misses_file = options, store, on_miss, misses_file
        self.records_misses = bool(misses_file)
        self._made: dict[tuple[Passes, int, Peer], list[Choice]] = {}
        self._lock = threading.Lock()
        self.tally = Tally(store.location, misses_are_served=on_miss in ("tune", "nearest"))
        if not os.path.exists(store.location) and (on_miss != "tune" or store.location.suffix == ".zip"):
            log.warning("there is no cache or bundle at %s, so no stored plan will be found", store.location)

    def with_on_miss(self, on_miss: str) -> "Chooser":
        """A chooser that shares this one's choices, and treats its own misses in another way."""
        other = copy.copy(self)
        other._on_miss = on_miss
        return other

    def choices(self, call: Call, capturing: bool, compiled: bool) -> dict[str, Choice]:
        """The choice for each pass of a call. Attention's two passes are chosen together, as they share statistics."""
        groups = [call.graphs] if call.function.op == "sdpa" else [{name: g} for name, g in call.graphs.items()]
        choices: dict[str, Choice] = {}
        for group in groups:
            passes = tuple((graph, self.options_for(graph, False)) for graph in group.values())
            self._record(passes, call.device.index)
            choices |= zip(group, self._remembered(passes, call.device.index, capturing, Peer(compiled)))
        self._announce(call.graphs.values(), choices.values())
        return choices

    def choice(self, graph: Graph, ordinal: int, peer: Peer, constant_weights: bool, capturing: bool) -> Choice:
        """The choice for one of the backend's graphs. Only `expect` records misses, as this may be a fallback."""
        [choice] = self._remembered(((graph, self.options_for(graph, constant_weights)),), ordinal, capturing, peer)
        self.tally.log_first_miss()
        self._announce([graph], [choice])
        return choice

    def wins_only_elsewhere(self, graph: Graph, ordinal: int) -> bool:
        """Whether the graph is left untuned, and another size of it has a plan that is not known to lose."""
        if self._on_miss != "pytorch" or self._store.paths(graph.key):
            return False
        times = defaultdict[str, list[Comparison]](list)
        for entry in nearest_entries(self._store, graph, open_device(ordinal).platform):
            times[entry.key] += entry.comparisons
        return any(all(plans_win(graph.op, [each]) for each in found) for found in times.values())

    def _announce(self, graphs: Iterable[Graph], choices: Iterable[Choice]) -> None:
        for (graph, choice), listener in itertools.product(zip(graphs, choices), _listeners):
            listener(graph, choice)

    def options_for(self, graph: Graph, constant_weights: bool) -> Options:
        return restricted(self._options._replace(constant_weights=constant_weights), graph)

    def _will_search_lightly(self, graph: Graph) -> bool:
        return self._on_miss == "tune" and self._options.search != "deep" and not self._store.paths(graph.key)

    def needs_notice(self, graph: Graph) -> bool:
        """Whether calling `expect` would be of use: misses are recorded, or this graph will be searched."""
        return self.records_misses or self._will_search_lightly(graph)

    def expect(self, graphs: Mapping[Graph, bool], ordinal: int) -> None:
        """Record these graphs' misses, and start compiling their candidates. Each maps to its `constant_weights`."""
        passes = tuple((graph, self.options_for(graph, constant)) for graph, constant in graphs.items())
        self._record(passes, ordinal)
        if searches := [(graph, options) for graph, options in passes if self._will_search_lightly(graph)]:
            ahead.start(open_device(ordinal), searches)

    def _record(self, passes: Passes, ordinal: int) -> None:
        if self._misses_file:
            requests = (Request(*each, open_device(ordinal), self._store) for each in passes)
            if missing := [each for each, request in zip(passes, requests) if isinstance(request.look_up(), Miss)]:
                record_misses(self._misses_file, missing)

    def _remembered(self, passes: Passes, ordinal: int, capturing: bool, peer: Peer) -> list[Choice]:
        # A capture holds the device's lock, for which a search that has ours may be waiting.
        with contextlib.nullcontext() if capturing else self._lock:
            if (passes, ordinal, peer) in self._made:
                return self._made[passes, ordinal, peer]
            # Shapes may change with every call, so a plain miss must be quick, and leave nothing behind.
            if self._on_miss == "pytorch" and not all(self._store.paths(graph.key) for graph, _ in passes):
                for graph, _ in passes:
                    self.tally.count(graph, Miss("no stored plan"))
                return [Choice(None, "no stored plan")] * len(passes)
            if capturing:  # timing would break the capture
                return [Choice(None, "it was captured in a CUDA graph before it had run once")] * len(passes)
            try:
                choices = self._choose(passes, ordinal, peer)
            except Exception as error:
                if not (isinstance(error, NoPlanError | Failure) or is_out_of_memory(error)):
                    raise
                choices = Choice(None, " ".join(str(error).split()))
            if isinstance(choices, Choice):
                choices = [choices] * len(passes)
            if not choices[0].miss:  # the user may yet tune it
                self._made[passes, ordinal, peer] = choices
            return choices

    def _wants_a_search(self, request: Request, found: Entry | Miss) -> bool:
        if isinstance(found, Miss):
            return self._on_miss in ("tune", "nearest")
        is_deeper = self._options.search == "deep" and found.result.effort.search != "deep"
        looks_further = is_deeper or not is_up_to_date(found, request.graph, request.options)
        return looks_further and self._on_miss == "tune" and not self._store.write_fault(found.key)

    def _choose(self, passes: Passes, ordinal: int, peer: Peer) -> list[Choice] | Choice:
        device = open_device(ordinal)
        device.start_cublas()
        requests, entries = [Request(*each, device, self._store, self._on_miss) for each in passes], []
        for request in requests:
            entry = request.look_up()
            self.tally.count(request.graph, entry if isinstance(entry, Miss) else None)
            if self._wants_a_search(request, entry):
                entry = request.in_place_of_a_miss().entry
            if isinstance(entry, Miss):
                miss = CacheMiss(f"no stored plan for {request.label}: {entry.reason}")
                return Choice(None, entry.reason, miss=miss if self._on_miss == "error" else None)
            entries.append(entry)
        times = [comparison(request, entry, peer) for request, entry in zip(requests, entries)]
        wins = plans_win(requests[0].graph.op, times)
        choices = []
        for request, entry, (_, plan_us, pytorch_us) in zip(requests, entries, times):
            plan = request.load(entry) if wins else None
            if isinstance(plan, Miss):
                return Choice(None, plan.reason)
            assert plan is None or isinstance(plan, GraphPlan)
            reason = f"the plan takes {plan_us:.1f} us, and PyTorch {pytorch_us:.1f}"
            time_us = plan_us if plan else pytorch_us
            choices.append(Choice(plan, reason, time_us, pytorch_us - time_us))
        return choices
