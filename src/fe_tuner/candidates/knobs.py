"""The settings of cuDNN's precompiled engines, unlisted ones too, always starting from what is fastest so far."""

import functools
import itertools
from collections.abc import Callable, Iterator

from ..ops import Graph
from ..program import Choice, CudnnStep, Program
from ..search.bench import Engine, Knob
from ..search.options import Options
from ..search.source import Context, Source

_MOST_VALUES = 40  # a count with more is sampled
_HOPELESS = 3.0  # times the best so far; knobs have not been seen to make up more
_GAIN = 0.99  # a smaller one is noise

Moves = Callable[[Engine, CudnnStep], list[list[CudnnStep]]]
Batches = Iterator[list[Program]]
Lane = tuple[tuple[Choice, ...], int | None]  # a variant, and one engine or all


def is_count(knob: Knob) -> bool:
    """Whether the knob is a count, such as split-K's, whose near values behave alike."""
    return knob.most - knob.least > _MOST_VALUES and "SPLIT" in knob.name


def values(knob: Knob, current: int | None) -> list[int]:
    """The values worth trying, nearest to the current one first."""
    every = range(knob.least, knob.most + 1, max(1, knob.step))
    if not is_count(knob):
        chosen = set(every)
    else:
        ladder = {factor << shift for shift in range(12) for factor in (1, 3)}
        near = {round(current * ratio) + gap for ratio in (0.85, 1, 1.15) for gap in (-1, 0, 1)} if current else ()
        chosen = {value for value in ladder.union(near) if value in every}
    return sorted(chosen, key=lambda value: (abs(value - (current or 0)), value))


def changed(step: CudnnStep, **knobs: int) -> CudnnStep:
    return CudnnStep.of(step.engine, dict(step.knobs) | knobs)


def starting_points(engine: Engine, best: CudnnStep) -> Iterator[CudnnStep]:
    """Settings for an untried engine: its defaults, the leader's settings, and its counts turned up."""
    default = CudnnStep(engine.number)
    borrowed = changed(default, **{k.name: v for k in engine.knobs for name, v in best.knobs if name == k.name})
    yield from (default, borrowed)
    for knob in engine.knobs:
        if is_count(knob):
            yield from (changed(default, **{knob.name: value}) for value in (8, 64) if value <= knob.most)


def moves(engine: Engine, step: CudnnStep) -> list[list[CudnnStep]]:
    """For each knob, the settings that differ from this one in that knob alone."""
    current = dict(step.knobs)
    return [
        [changed(step, **{knob.name: value}) for value in values(knob, current.get(knob.name))] for knob in engine.knobs
    ]


class _Descent:
    """Keeps the fastest program of each lane, and always does the next task of the fastest lane."""

    def __init__(self, context: Context, moves: Moves) -> None:
        self._context, self._moves, self._time_us = context, moves, context.history.time_us
        self._engines = functools.cache(self._precompiled_engines)
        self._leaders: dict[Lane, Program] = {}
        self._tasks: dict[Batches, tuple[Lane, float]] = {}  # the factor orders the tasks of equally fast lanes
        self._noticed, self._best_us = 0, float("inf")

    def batches(self) -> Batches:
        while True:
            self._notice_new_times()
            task = min(self._tasks, key=self._priority, default=None)
            if task is None or self._priority(task) > _HOPELESS * self._best_us:
                return
            if (batch := next(task, None)) is None:
                del self._tasks[task]
            else:
                yield batch

    def _priority(self, task: Batches) -> float:
        lane, factor = self._tasks[task]
        return factor * self._time_us(self._leaders[lane])

    def _notice_new_times(self) -> None:
        timed = self._context.history.timed
        new, self._noticed = sorted(timed[self._noticed :], key=self._time_us), len(timed)
        self._best_us = min([self._best_us, *map(self._time_us, new)])
        for program in (program for program in new if program.uses_cudnn):
            whole, own = (program.variant, None), (program.variant, program.cudnn_step.engine)
            if whole not in self._leaders:
                self._tasks[self._rest_of_list(whole)] = whole, 1.0
                self._tasks[self._unlisted_engines(whole)] = whole, 1.05
            if own not in self._leaders:
                self._tasks[self._descend(own)] = own, 1.01
            for lane in (whole, own):
                if self._time_us(program) < _GAIN * self._time_us(self._leaders.setdefault(lane, program)):
                    self._leaders[lane] = program

    def _precompiled_engines(self, inner: Graph | None) -> dict[int, Engine]:
        return {e.number: e for e in self._context.bench.engines(inner) if e.knobs and not e.compiled}

    def _rest_of_list(self, lane: Lane) -> Batches:
        leader = self._leaders[lane]
        inner = leader.cudnn_step.graph
        yield [leader.with_plan(s) for s in self._context.listed_plans(inner) if s.engine in self._engines(inner)]

    def _unlisted_engines(self, lane: Lane) -> Batches:
        leader = self._leaders[lane]
        step = leader.cudnn_step
        unseen = (e for e in self._engines(step.graph).values() if (leader.variant, e.number) not in self._leaders)
        yield [leader.with_plan(start) for engine in unseen for start in starting_points(engine, step)]

    def _descend(self, lane: Lane) -> Batches:
        """Go round the groups of moves from the lane's leader, until a whole round gains nothing."""
        step, fruitless = self._leaders[lane].cudnn_step, 0
        engine = self._engines(step.graph).get(step.engine)
        for turn in itertools.count():
            leader = self._leaders[lane]
            groups = self._moves(engine, leader.cudnn_step) if engine else []
            if fruitless >= len(groups):
                return
            yield [leader.with_plan(move) for move in groups[turn % len(groups)]]
            fruitless = fruitless + 1 if self._leaders[lane] is leader else 0


class Knobs(Source):
    name, version = "knobs", 1
    moves = staticmethod(moves)

    def applies(self, graph: object, options: Options) -> bool:
        return options.search == "deep"

    def refinements(self, context: Context) -> Batches:
        return _Descent(context, self.moves).batches()


SOURCE = Knobs()
