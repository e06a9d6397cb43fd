"""Deep search: equivalent forms and knobs, always spending the next moment on what is fastest so far."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

from ..forms.program import CudnnStep, Program
from ..forms.rules import all_forms
from ..ops import Graph
from . import knobs
from .bench import DeepBench, Engine
from .ledger import Ledger
from .options import Options

Moves = Callable[[Engine, CudnnStep], list[list[CudnnStep]]]

_FIRST_LOOK = 3  # listed plans by which a form is first judged
_HOPELESS = 3.0  # times the best so far; knobs have not been seen to make up more
_GAIN = 0.99  # a smaller one is noise
_BATCH = 12
_MOST_CRASHES = 2  # after which an engine is left alone

# Work yields, after each piece, the best time that it has reached. That is its place in the queue.
Work = Iterator[float]


class Explorer:
    """A form is handled as a Program whose engine and knobs are still open."""

    def __init__(self, ledger: Ledger, graph: Graph, options: Options, moves: Moves = knobs.moves) -> None:
        self._ledger, self._bench = ledger, cast(DeepBench, ledger.bench)
        self._graph, self._options, self._moves = graph, options, moves
        self._engines = functools.cache(lambda inner: {engine.number: engine for engine in self._bench.engines(inner)})
        self._queue: list[tuple[float, int, Work]] = []
        self._tickets = itertools.count()
        self._best_us = math.inf
        self._leaders: dict[tuple[str, int], Program] = {}  # the fastest of each form on each engine
        self._crashes: list[int] = []

    def fastest(self, count: int) -> list[Program]:
        timed = (program for program in self._ledger.trials if self._ledger.time_us(program) < math.inf)
        return heapq.nsmallest(count, timed, key=self._ledger.time_us)

    def explore(self, starts: Sequence[Program]) -> bool:
        """Returns whether nothing was left to try when it stopped."""
        plain_us = self._time(starts)
        self._push(plain_us, self._widen(Program.plain(self._graph, CudnnStep(0))))
        forms = all_forms(self._graph) if self._options.forms and not self._ledger.out_of_time() else []
        programs = [form.program(self._options.constant_weights) for form in forms]
        self._bench.compile_ahead([kernel for program in programs for kernel in program.kernels])
        for program in programs:
            self._push(0.0, self._first_look(program))

        while self._queue and not self._ledger.out_of_time():
            time_us, _, work = heapq.heappop(self._queue)
            if time_us > _HOPELESS * self._best_us:
                return True
            if (reached := next(work, None)) is not None:
                self._push(reached, work)
        return not self._ledger.out_of_time()

    def _push(self, time_us: float, work: Work) -> None:
        heapq.heappush(self._queue, (time_us, next(self._tickets), work))

    def _listed(self, form: Program) -> list[CudnnStep]:
        inner = form.cudnn_step.graph
        return self._bench.listed(inner) if inner else [program.cudnn_step for program in self._bench.candidates()]

    def _first_look(self, form: Program) -> Work:
        if listed := self._listed(form):
            count = 1 if self._graph.compiles_every_plan else _FIRST_LOOK
            self._push(self._try(map(form.with_plan, listed[:count])), self._widen(form))
        yield from ()

    def _widen(self, form: Program) -> Work:
        """The rest of the form's list, then the engines that are not on it. Those that compile cost too much."""
        engines = self._engines(form.cudnn_step.graph)
        quick = {number for number, engine in engines.items() if engine.knobs and not engine.compiled}
        listed = [step for step in self._listed(form) if step.engine in quick or self._graph.compiles_every_plan]
        self._try(map(form.with_plan, listed))
        own = [program for (words, _), program in self._leaders.items() if words == form.form]
        if own:
            leader = min(own, key=self._ledger.time_us)
            yield self._ledger.time_us(leader) * 1.05  # after the leader's own knobs
            unseen = (engines[number] for number in sorted(quick) if (form.form, number) not in self._leaders)
            steps = (step for engine in unseen for step in knobs.starting_points(engine, leader.cudnn_step))
            self._try(map(form.with_plan, steps))

    def _descend(self, lane: tuple[str, int]) -> Work:
        """Go round the groups of moves from the lane's leader, until a whole round gains nothing."""
        engine = self._engines(self._leaders[lane].cudnn_step.graph).get(lane[1])
        if engine is None or (engine.compiled and not self._graph.compiles_every_plan):
            return
        fruitless = 0
        for turn in itertools.count():
            leader = self._leaders[lane]
            groups = self._moves(engine, leader.cudnn_step)
            if fruitless >= len(groups):
                return
            reached = self._try(map(leader.with_plan, groups[turn % len(groups)]))
            fruitless = 0 if reached < _GAIN * self._ledger.time_us(leader) else fruitless + 1
            yield self._ledger.time_us(self._leaders[lane])

    def _try(self, programs: Iterable[Program]) -> float:
        """Check and time those that are new, while there is time. Returns the best of their times."""
        ledger, best = self._ledger, math.inf
        batch: list[Program] = []
        for program in programs:
            engine = program.cudnn_step.engine
            if program in ledger.trials or self._crashes.count(engine) >= _MOST_CRASHES:
                continue
            if ledger.out_of_time():
                break
            if ledger.works(program):
                batch.append(program)
            self._crashes += [engine] * ledger.trials[program].dangerous
            if len(batch) == _BATCH:
                best, batch = min(best, self._time(batch)), []
        return min(best, self._time(batch))

    def _time(self, programs: Sequence[Program]) -> float:
        ledger = self._ledger
        for program, [time_us] in zip(programs, self._bench.time(programs, 1) if programs else ()):
            ledger.note(program, time_us=time_us, samples=1)
            self._best_us = min(self._best_us, time_us)
        known = set(self._leaders)
        for program in sorted(programs, key=ledger.time_us):
            lane = (program.form, program.cudnn_step.engine)
            if lane not in self._leaders or ledger.time_us(program) < _GAIN * ledger.time_us(self._leaders[lane]):
                self._leaders[lane] = program
                if lane not in known:
                    known.add(lane)
                    self._push(ledger.time_us(program) * 1.01, self._descend(lane))  # after the form's list
        return min(map(ledger.time_us, programs), default=math.inf)
