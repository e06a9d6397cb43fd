"""The search over cuDNN's listed plans."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from ..errors import NoPlanError
from ..forms.program import Program
from .bench import Bench, Built, Trial
from .options import Effort, Options
from .race import race, ranking, retime

log = logging.getLogger("fe_tuner")


class Result(NamedTuple):
    program: Program
    built: Built
    time_us: float
    default_time_us: float  # of the first listed plan that works
    error: float | None
    trials: tuple[Trial, ...]
    effort: Effort
    caveats: tuple[str, ...] = ()


def search(bench: Bench, options: Options, label: str, earlier_winners: Sequence[Program] = ()) -> Result:
    """Find the fastest right plan. Earlier winners are tried first, on top of the limit."""
    trials = {program: bench.check(program) for program in dict.fromkeys(earlier_winners)}
    working, exhausted = _check_listed(bench, options, trials)
    runners = [program for program, trial in trials.items() if trial.outcome == "ok"]
    if not runners:
        raise no_plan_error(label, trials.values())
    first_guess = (working or runners)[0]

    samples = race(bench, runners)
    times = {program: median(values) for program, values in samples.items()}
    for program in runners:
        trials[program] = trials[program]._replace(time_us=times[program], samples=len(samples[program]))
    workspace = {program: trials[program].workspace_bytes for program in runners}
    ranked = ranking(times, workspace, first_guess)
    final = retime(bench, {program: times[program] for program in (ranked[0], first_guess)})
    ranked = list(dict.fromkeys([ranking(final, workspace, first_guess)[0], *ranked]))
    times |= final

    winner, caveats = _first_to_survive(bench, ranked, trials)
    for caveat in caveats:
        log.warning("%s: %s", label, caveat)
    built = bench.finish(winner)
    effort = Effort(options.limit, options.budget, len(working), exhausted, bench.elapsed())
    error = trials[winner].error
    return Result(winner, built, times[winner], times[first_guess], error, tuple(trials.values()), effort, caveats)


def _check_listed(bench: Bench, options: Options, trials: dict[Program, Trial]) -> tuple[list[Program], bool]:
    """Go down cuDNN's list until enough plans work. Returns them, and whether the list ran out."""
    working: list[Program] = []
    for program in dict.fromkeys(bench.candidates()):
        out_of_time = options.budget is not None and bench.elapsed() >= options.budget
        if working and (len(working) == options.limit or out_of_time):
            return working, False
        if program not in trials:
            trials[program] = bench.check(program)
        if trials[program].outcome == "ok":
            working.append(program)
    return working, True


def _first_to_survive(
    bench: Bench, ranked: list[Program], trials: dict[Program, Trial]
) -> tuple[Program, tuple[str, ...]]:
    """The best plan that is also right on the hard inputs. If none is, the best plan, with a caveat."""
    failed: dict[Program, Trial] = {}
    for program in ranked:
        trial = bench.stress(program)
        if trial is None or trial.outcome == "ok":
            for loser, failure in failed.items():
                reason = f"on very negative scores, {failure.reason}"
                trials[loser] = trials[loser]._replace(outcome=failure.outcome, reason=reason)
            return program, ()
        failed[program] = trial
    return ranked[0], (f"no plan is right on very negative attention scores ({failed[ranked[0]].reason})",)


def no_plan_error(label: str, trials: Iterable[Trial]) -> NoPlanError:
    by_reason = defaultdict(list)
    for trial in trials:
        by_reason[f"{trial.outcome}: {trial.reason}"].append(trial.candidate)
    lines = "".join(f"\n  {reason}\n    {'; '.join(candidates)}" for reason, candidates in by_reason.items())
    return NoPlanError(f"no plan works for {label}. Tried:{lines}" if lines else f"cuDNN lists no plan for {label}")
