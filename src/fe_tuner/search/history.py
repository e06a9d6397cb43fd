"""What a search has tried so far."""

import heapq
import math
from collections.abc import Iterable, Sequence

from ..program import Program
from .bench import Bench, Trial
from .options import Options

_MOST_KEPT = 150  # of each kind of trial, in a stored search
_BUDGET_SHARE = 0.9  # the rest is left for the final timing


class History:
    def __init__(self, bench: Bench, options: Options, dangers: Sequence[Trial]) -> None:
        self.bench, self._options = bench, options
        self.trials: dict[Program, Trial] = {}
        self.timed: list[Program] = []  # by a deep search, in order
        self._dangers = {trial.candidate: trial for trial in dangers}

    def out_of_time(self) -> bool:
        return self.seconds_left() <= 0

    def seconds_left(self) -> float:
        return math.inf if self._options.budget is None else self._options.budget * _BUDGET_SHARE - self.bench.elapsed()

    def works(self, program: Program) -> bool:
        """Check a candidate, once. One that crashed or hung in an earlier search is not run again."""
        if program not in self.trials:
            trial = self._dangers.get(str(program)) or self.bench.check(program)
            self.trials[program] = trial._replace(found_s=round(self.bench.elapsed(), 4))
        return self.trials[program].outcome == "ok"

    def working(self, programs: Iterable[Program]) -> list[Program]:
        """The programs that have been checked, and passed."""
        return [program for program in programs if program in self.trials and self.works(program)]

    def fastest(self, count: int, programs: Iterable[Program] | None = None) -> list[Program]:
        """The fastest of the programs that work and have been timed."""
        tried = (program for program in (self.timed if programs is None else programs) if program in self.trials)
        return heapq.nsmallest(count, (p for p in tried if self.time_us(p) < math.inf), key=self.time_us)

    def note(self, program: Program, **fields: object) -> None:
        self.trials[program] = self.trials[program]._replace(**fields)  # type: ignore[arg-type]

    def time_us(self, program: Program) -> float:
        trial = self.trials[program]
        return (trial.outcome == "ok" and trial.time_us) or math.inf

    def kept_trials(self) -> tuple[Trial, ...]:
        """The trials to store. Of a long search: the fastest, each step forward, the first failures, every crash."""
        timed = sorted((trial for trial in self.trials.values() if trial.time_us), key=lambda trial: trial.time_us or 0)
        kept, best = set(timed[:_MOST_KEPT]), math.inf
        for failed in (lambda trial: trial.rejected, lambda trial: not trial.time_us):
            kept.update([trial for trial in self.trials.values() if failed(trial)][: _MOST_KEPT // 3])
        for program, trial in self.trials.items():
            if self.time_us(program) < best or trial.dangerous:
                kept.add(trial)
                best = min(best, self.time_us(program))
        tried = {trial.candidate for trial in self.trials.values()}
        remembered = (trial for trial in self._dangers.values() if trial.candidate not in tried)
        return (*(trial for trial in self.trials.values() if trial in kept), *remembered)
