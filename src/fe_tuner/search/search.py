"""The search: cuDNN's listed plans, for a deep search more, and then a race among the best."""

import logging
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, cast

from ..forms.program import Program
from ..ops import Computation, Graph, describe
from .bench import Bench, Built, Culprit, Trial, no_plan_error
from .ledger import Ledger
from .options import Effort, Options
from .race import race, ranking, retime

log = logging.getLogger("fe_tuner")

_FINALISTS = 8
_KEPT_FOR_FORMS = 0.7  # of the budget. Where a form gains most, cuDNN's own plans are slow to check
_NONE_IS_RIGHT = "no plan is right on very negative attention scores"


class Result(NamedTuple):
    program: Program
    built: Built
    time_us: float
    default_time_us: float
    first_guess: str  # the first listed plan that works
    error: float | None
    trials: Sequence[Trial]
    effort: Effort
    caveats: tuple[str, ...] = ()

    @property
    def known_fault(self) -> str | None:
        """The caveat that the winner is wrong on some inputs, if there is one."""
        return next((caveat for caveat in self.caveats if caveat.startswith(_NONE_IS_RIGHT)), None)


def search(
    bench: Bench,
    graph: Computation,
    options: Options,
    name: str = "",
    earlier_winners: Sequence[Program] = (),
    dangers: Sequence[Trial] = (),
) -> Result:
    """Find the fastest right plan. Earlier winners are tried first, on top of the limit."""
    label, ledger = name or describe(graph.problem), Ledger(bench, options, dangers)
    explorer, late = None, frozenset[Program]()
    if options.search == "deep":
        from .deep import Explorer

        explorer = Explorer(ledger, cast(Graph, graph), options)
        late = explorer.prepare()
    earlier = [program for program in earlier_winners if _is_allowed(program, options) and ledger.works(program)]
    candidates = list(dict.fromkeys(bench.candidates()))
    if explorer:
        _check_listed(ledger, candidates, options.limit, late, _KEPT_FOR_FORMS * (options.budget or 0))
        explorer.look_at_forms()
    listed, exhausted = _check_listed(ledger, candidates, options.limit, late)
    runners, settled = list(dict.fromkeys(earlier + listed)), False
    if explorer:
        settled = explorer.explore(runners)
        listed = [p for p in candidates if p in listed or (p in late and p in ledger.trials and ledger.works(p))]
        runners = list(dict.fromkeys(runners + listed + explorer.fastest(_FINALISTS)))
    while True:
        if not (runners := [program for program in runners if ledger.works(program)]):
            raise no_plan_error(label, ledger.kept_trials())
        first_guess = next(filter(ledger.works, listed), runners[0])
        try:
            ranked, times = _rank(ledger, runners, first_guess)
        except Culprit as culprit:
            ledger.trials[culprit.program] = culprit.trial
            continue
        winner, caveats = _first_to_survive(ledger, ranked, label) if graph.has_hard_inputs else (ranked[0], ())
        if isinstance(built := bench.finish(winner), Built):
            break
        ledger.trials[winner] = built

    asked = (options.search, options.limit, options.budget, options.cold_l2)
    counts = (len(ledger.trials), sum(trial.rejected for trial in ledger.trials.values()))
    effort = Effort(*asked, len(listed), exhausted, settled, *counts, bench.elapsed())
    figures = (times[winner], times[first_guess], str(first_guess), ledger.trials[winner].error)
    return Result(winner, built, *figures, ledger.kept_trials(), effort, caveats)


def _rank(ledger: Ledger, runners: list[Program], first_guess: Program) -> tuple[list[Program], dict[Program, float]]:
    """Best first, and their times. Those of the winner and of the first guess are fresh."""
    samples = race(ledger.bench, runners)
    times = {program: median(values) for program, values in samples.items()}
    for program in runners:
        ledger.note(program, time_us=times[program], samples=len(samples[program]))
    workspace = {program: ledger.trials[program].workspace_bytes for program in runners}
    ranked = ranking(times, workspace, first_guess)
    final = retime(ledger.bench, {program: times[program] for program in (ranked[0], first_guess)})
    return list(dict.fromkeys([ranking(final, workspace, first_guess)[0], *ranked])), times | final


def _is_allowed(program: Program, options: Options) -> bool:
    """The other restrictions are enforced when the plan is built."""
    prepares_weights = any(kernel.weights_only for kernel in program.kernels)
    return (options.forms or not program.form) and (options.constant_weights or not prepares_weights)


def _check_listed(
    ledger: Ledger, candidates: list[Program], limit: int, late: frozenset[Program], kept_s: float = 0.0
) -> tuple[list[Program], bool]:
    """Go through cuDNN's list until enough plans work. Returns them, and whether the list ran out.

    Those that other processes are still compiling are built here only if nothing else works.
    """
    working: list[Program] = []
    for program in sorted(candidates, key=late.__contains__):
        too_late = program in late or (ledger.seconds_left() <= kept_s and program not in ledger.trials)
        if working and (len(working) == limit or too_late):
            return working, False
        if ledger.works(program):
            working.append(program)
    return working, True


def _first_to_survive(ledger: Ledger, ranked: list[Program], label: str) -> tuple[Program, tuple[str, ...]]:
    """The best plan that is also right on the hard inputs. If none is, the best plan, with a caveat."""
    failed: dict[Program, Trial] = {}
    for program in ranked:
        trial = ledger.bench.stress(program)
        if trial is None or trial.outcome == "ok":
            for loser, failure in failed.items():
                ledger.note(loser, outcome=failure.outcome, reason=f"on very negative scores, {failure.reason}")
            return program, (f"{len(failed)} faster plan(s) were wrong on very negative scores",) * bool(failed)
        failed[program] = trial
    # Wrong values on rare inputs can be lived with, if there is no choice. A crash or a stray write cannot.
    for program, trial in failed.items():
        if trial.outcome in ("wrong", "memory"):
            caveat = f"{_NONE_IS_RIGHT} ({trial.reason})"
            log.warning("%s: %s", label, caveat)
            return program, (caveat,)
    raise no_plan_error(f"{label} on very negative scores", failed.values())
