"""Deep search: equivalent forms and knobs, always spending the next moment on what is fastest so far."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

from ..forms.depthwise import direct_programs
from ..forms.fusion import split_program
from ..forms.program import CudnnStep, Program
from ..forms.rules import all_forms
from ..ops import Graph
from . import knobs
from .bench import Culprit, DeepBench, Engine
from .ledger import Ledger
from .options import Options
from .waves import waves

Moves = Callable[[Engine, CudnnStep], list[list[CudnnStep]]]

_TRYING_S = 0.25  # kept back for trying what was compiled first
_HOPELESS = 3.0  # times the best so far; knobs have not been seen to make up more
_GAIN = 0.99  # a smaller one is noise
_BATCH = 12
_MOST_CRASHES = 2  # after which an engine is left alone

# Work yields, after each piece, the best time that it has reached. That is its place in the queue.
Work = Iterator[float]
Lane = tuple[str, Graph | None, int]  # a form's words, the graph that cuDNN runs, and an engine


def _lane(program: Program) -> Lane:
    return program.form, program.cudnn_step.graph, program.cudnn_step.engine


class Explorer:
    """A form is handled as a Program whose engine and knobs are still open."""

    def __init__(self, ledger: Ledger, graph: Graph, options: Options, moves: Moves = knobs.moves) -> None:
        self._ledger, self._bench = ledger, cast(DeepBench, ledger.bench)
        self._graph, self._options, self._moves = graph, options, moves
        self._engines = functools.cache(lambda inner: {engine.number: engine for engine in self._bench.engines(inner)})
        self._queue: list[tuple[float, int, Work]] = []
        self._tickets = itertools.count()
        self._best_us = math.inf
        self._leaders: dict[Lane, Program] = {}  # the fastest of each
        self._crashes: list[int] = []
        self._forms = [form.program(options.constant_weights) for form in (all_forms(graph) if options.forms else ())]
        self._direct = list(direct_programs(graph, options.constant_weights)) if options.forms else []
        self._late: set[Program] = set()  # asked for by `prepare`, and still being compiled
        self._wait_s, self._all_compiled = 0.0, False

    def fastest(self, count: int) -> list[Program]:
        timed = (program for program in self._ledger.trials if self._ledger.time_us(program) < math.inf)
        return heapq.nsmallest(count, timed, key=self._ledger.time_us)

    def prepare(self) -> frozenset[Program]:
        """Try our own kernels, and where every plan must be compiled, compile the first ones side by side.

        Returns those that are not ready yet.
        """
        if self._direct:
            self._bench.compile_ahead([kernel for program in self._direct for kernel in program.kernels])
            self._time(list(filter(self._ledger.works, self._direct)))
        if self._graph.compiles_every_plan:
            lists = [self._bench.candidates(), *map(self._first_look, self._forms)]
            ranks = itertools.zip_longest(*lists)
            awaited = list(dict.fromkeys(p for rank in ranks for p in rank if p and self._must_compile(p)))
            self._bench.start_compiling(awaited)
            self._compile_kernels()
            self._late = set(awaited)
            nothing_else = self._late.issuperset(lists[0])
            while nothing_else and self._late and (wait_s := self._ledger.seconds_left() - _TRYING_S) > 0:
                self._late.difference_update(self._bench.compiled(wait_s))
        return frozenset(self._late)

    def _must_compile(self, program: Program) -> bool:
        return (program.cudnn_step.graph or self._graph).compiles_every_plan

    def _compile_kernels(self) -> None:
        if not self._ledger.out_of_time():
            self._bench.compile_ahead([kernel for form in self._forms for kernel in form.kernels])

    def _first_look(self, form: Program) -> list[Program]:
        """The listed plans by which a form is first judged."""
        count = 2 if self._must_compile(form) else 3
        return [form.with_plan(step) for step in self._listed(form)[:count]]

    def look_at_forms(self) -> None:
        if not self._graph.compiles_every_plan:
            self._compile_kernels()
        for form in self._forms:
            if not self._ledger.out_of_time():
                self._push(self._try(p for p in self._first_look(form) if p not in self._late), self._widen(form))

    def explore(self, starts: Sequence[Program]) -> bool:
        """Returns whether nothing was left to try when it stopped."""
        ledger, plain = self._ledger, Program.plain(self._graph, CudnnStep(0))
        listed_us = self._time(starts)
        for own in filter(None, (plain, split_program(self._graph))):
            self._push(listed_us, self._widen(own))

        compiling = self._compile(plain)
        while not ledger.out_of_time():
            busy = bool(self._queue) and self._queue[0][0] <= _HOPELESS * self._best_us
            self._wait_s = 0.0 if busy else ledger.seconds_left()
            if not next(compiling, False) and not busy:
                return self._all_compiled
            if busy:
                _, _, work = heapq.heappop(self._queue)
                if (reached := next(work, None)) is not None:
                    self._push(reached, work)
        return False

    def _compile(self, plain: Program) -> Iterator[bool]:
        """Keeps the compiling processes fed, and tries what they deliver. Yields between pieces of work."""
        yield from self._receive(self._late)
        wave_s = 0.0
        for wave in self._waves(plain):
            if self._ledger.seconds_left() < wave_s:  # it would only slow the next search down
                return
            started, awaited = self._bench.elapsed(), {p for p in wave if p not in self._ledger.trials}
            self._bench.start_compiling([program for program in wave if program in awaited])
            yield from self._receive(awaited)
            wave_s = 0.7 * (self._bench.elapsed() - started)
        self._all_compiled = True

    def _receive(self, awaited: set[Program]) -> Iterator[bool]:
        while awaited:
            yield True
            ready = self._bench.compiled(self._wait_s)
            awaited.difference_update(ready)
            self._try(ready)

    def _waves(self, plain: Program) -> Iterator[list[Program]]:
        size = self._bench.compilers()
        if self._graph.op.startswith("sdpa"):
            size *= 3  # most of attention's settings are refused at once
        form = min(self._leaders.values(), key=self._ledger.time_us, default=plain)
        with_choice = [
            engine
            for engine in self._engines(form.cudnn_step.graph).values()
            if engine.compiled and any(knob.most > knob.least and not knobs.is_count(knob) for knob in engine.knobs)
        ]
        # The leader's own engine, then the newest: cuDNN numbers engines as it adds them.
        with_choice.sort(key=lambda engine: (engine.number != form.cudnn_step.engine, -engine.number))
        yield from waves(self._ledger, self._graph, form, with_choice, size, lambda: self._best_us)

    def _push(self, time_us: float, work: Work) -> None:
        heapq.heappush(self._queue, (time_us, next(self._tickets), work))

    def _listed(self, form: Program) -> list[CudnnStep]:
        if inner := form.cudnn_step.graph:
            return self._bench.listed(inner)
        return [program.cudnn_step for program in self._bench.candidates() if not program.cudnn_step.graph]

    def _widen(self, form: Program) -> Work:
        """The rest of the form's list, then the engines that are not on it. Those that compile come in waves."""
        engines = self._engines(form.cudnn_step.graph)
        quick = {number for number, engine in engines.items() if engine.knobs and not engine.compiled}
        listed = [step for step in self._listed(form) if step.engine in quick]
        self._try(map(form.with_plan, listed))
        own = [program for lane, program in self._leaders.items() if lane[:2] == _lane(form)[:2]]
        if own:
            leader = min(own, key=self._ledger.time_us)
            yield self._ledger.time_us(leader) * 1.05  # after the leader's own knobs
            unseen = (engines[n] for n in sorted(quick) if (*_lane(form)[:2], n) not in self._leaders)
            steps = (step for engine in unseen for step in knobs.starting_points(engine, leader.cudnn_step))
            self._try(map(form.with_plan, steps))

    def _descend(self, lane: Lane) -> Work:
        """Go round the groups of moves from the lane's leader, until a whole round gains nothing."""
        engine = self._engines(lane[1]).get(lane[2])
        if engine is None or engine.compiled:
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
        try:
            times = self._bench.time(programs, 1) if programs else []
        except Culprit as culprit:
            ledger.trials[culprit.program] = culprit.trial
            return self._time([program for program in programs if program != culprit.program])
        for program, [time_us] in zip(programs, times):
            ledger.note(program, time_us=time_us, samples=1)
            self._best_us = min(self._best_us, time_us)
        known = set(self._leaders)
        for program in sorted((program for program in programs if program.uses_cudnn), key=ledger.time_us):
            lane = _lane(program)
            if lane not in self._leaders or ledger.time_us(program) < _GAIN * ledger.time_us(self._leaders[lane]):
                self._leaders[lane] = program
                if lane not in known:
                    known.add(lane)
                    self._push(ledger.time_us(program) * 1.01, self._descend(lane))  # after the form's list
        return min(map(ledger.time_us, programs), default=math.inf)
