"""Spends a deep search's budget: on every source's candidates, and then on their refinements."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from ..program import Program
from .bench import Culprit
from .source import Candidate, Context, Source

_BATCH = 12
_MOST_CRASHES = 2  # after which an engine is left alone


class DeepSearch:
    def __init__(self, context: Context) -> None:
        self._context, self._history, self._bench = context, context.history, context.bench
        self._compiling: set[Program] = set()  # in other processes
        self._crashes: Counter[int] = Counter()

    def try_candidates(self, candidates: Sequence[Candidate]) -> None:
        """Time them in their order, but of cuDNN's list only `limit`. Those that must compile come when ready."""
        context = self._context
        self._compile(context.programs(each for each in candidates if context.must_compile(each.program)))
        quick = [each for each in candidates if not context.must_compile(each.program)]
        context.compile_ahead(candidates)
        # Earlier winners, and what should beat the first guess, are timed however short the budget is.
        ahead = [each for each in quick[: context.options.limit or None] if each.promise > 1]
        likely = [*self._history.trials, *context.programs(ahead)]
        self._time(list(filter(self._history.works, dict.fromkeys(likely))))
        self._try(filter(self._is_within_limit, context.programs(quick)))

    def _is_within_limit(self, program: Program) -> bool:
        listed, limit = self._context.listed, self._context.options.limit
        return not limit or program not in listed or len(self._history.working(listed)) < limit

    def refine(self, sources: Sequence[Source]) -> bool:
        """Time quick refinements here while other processes compile the slow ones. Returns whether none is left."""
        history, context = self._history, self._context
        quick = itertools.chain(*(source.refinements(context) for source in sources if not source.compiles))
        slow = itertools.chain(*(source.refinements(context) for source in sources if source.compiles))
        sent_s, settled = None, True
        while not history.out_of_time():
            while settled and not self._compiling and (batch := next(slow, None)) is not None:
                # A batch that cannot end in time would only slow the next search down.
                settled = sent_s is None or history.seconds_left() > 0.7 * (self._bench.elapsed() - sent_s)
                if settled:
                    sent_s = self._bench.elapsed()
                    self._compile(batch)
            batch = next(quick, None)
            if batch is None and not self._compiling:
                return settled
            self._try(batch or ())
            if self._compiling:
                ready = self._bench.compiled(history.seconds_left() if batch is None else 0.0)
                self._compiling.difference_update(ready)
                self._try(ready)
        return False

    def _compile(self, programs: Iterable[Program]) -> None:
        new = [program for program in dict.fromkeys(programs) if program not in self._history.trials]
        self._bench.start_compiling(new)
        self._compiling.update(new)

    def _try(self, programs: Iterable[Program]) -> None:
        """Check and time those that are new, while there is time."""
        history = self._history
        batch: list[Program] = []
        for program in programs:
            engine = program.cudnn_step.engine if program.uses_cudnn else -1
            if history.out_of_time():
                break
            if program in history.trials or self._crashes[engine] >= _MOST_CRASHES:
                continue
            if history.works(program):
                batch.append(program)
            elif history.trials[program].dangerous:
                self._crashes[engine] += 1
            if len(batch) == _BATCH:
                self._time(batch)
                batch = []
        self._time(batch)

    def _time(self, programs: Sequence[Program]) -> None:
        due = [program for program in programs if not self._history.trials[program].time_us]  # a slow one has a time
        try:
            times = self._bench.time(due, 1) if due else []
        except Culprit as culprit:
            self._history.trials[culprit.program] = culprit.trial
            return self._time([program for program in programs if program != culprit.program])
        for program, [time_us] in zip(due, times):
            self._history.note(program, time_us=time_us, samples=1)
        self._history.timed += programs
