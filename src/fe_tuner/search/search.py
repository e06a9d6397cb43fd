"""The search: try the most promising candidates, in a deep search refine them, and race the best."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Literal, NamedTuple

from ..ops import Computation, describe
from ..program import Program, Recipe
from .bench import Bench, Built, Culprit, Trial, no_plan_error
from .deep import DeepSearch
from .history import History
from .options import TIMER, Effort, Options
from .patience import SLOW_US
from .race import race, ranking, retime
from .source import Candidate, Context, Source, versions

_FINALISTS = 8
_ON_HARD_INPUTS = "on very negative scores"


class Result(NamedTuple):
    program: Program
    built: Built
    time_us: float
    default_time_us: float
    first_guess: str  # the first listed plan that works
    error: float | None
    trials: Sequence[Trial]
    effort: Effort
    recipe: Recipe
    sources: dict[str, int]  # the version of each that was searched
    caveats: tuple[str, ...] = ()
    withdrawn: str = ""  # why the winner must not run, if it is known to be wrong

    @property
    def baseline(self) -> Literal["cuDNN", "fe_tuner"]:
        """Whose the first guess is. It is our kernel or form where cuDNN has no working plan for the graph as it is."""
        # Entries keep only its name. There, an engine follows a form after a bare comma, and a kernel after "then".
        return "cuDNN" if re.search(r"(^|, then )engine \d", self.first_guess) else "fe_tuner"


def search(
    bench: Bench,
    graph: Computation,
    options: Options,
    sources: Sequence[Source],
    name: str = "",
    earlier_winners: Sequence[Program] = (),
    dangers: Sequence[Trial] = (),
    neighbours: Sequence[Recipe] = (),
) -> Result:
    """Find the fastest right plan. Earlier winners are tried first, on top of the limit."""
    label = name or describe(graph.problem)
    history = History(bench, options, dangers, label)
    context = Context(graph, options, history, sources, neighbours)
    rebuilt = (
        _rebuilt(program._replace(mending=None, fence=None), context) for program in dict.fromkeys(earlier_winners)
    )
    runners, settled = [program for program in rebuilt if program and history.works(program)], False
    if options.search == "deep":
        candidates, deep = _by_promise(context, context.sources), DeepSearch(context)
        deep.try_candidates(candidates)
        settled = deep.refine(list(context.sources.values()))
        first = history.working(history.timed)[: options.limit or None]
        exhausted = all(program in history.trials for program in context.listed) and not history.out_of_time()
    elif options.search == "nearest":
        first, exhausted = _first_guess(context), False
        borrowed = _by_promise(context, [name for name, source in context.sources.items() if source.borrows])
        runners += _first_to_work(history, _with_kernels_compiled(context, borrowed, len(borrowed)), 0)
    else:
        first, exhausted = _most_promising(context)
    listed = history.working(context.listed)[: options.limit or None] or _first_guess(context)
    runners = runners + first + listed + history.fastest(_FINALISTS) or _first_to_work(history, context.listed, 1)
    runners = list(dict.fromkeys(runners + history.retry_stopped()))
    gave_up = history.gives_up()
    reserves = context.programs(_by_promise_when_asked(context))
    while True:
        if not (runners := history.working(runners) or _first_to_work(history, reserves, 1)):
            raise no_plan_error(label, history.kept_trials())
        first_guess = next(filter(history.works, listed), runners[0])
        try:
            ranked, times = _rank(history, runners, first_guess)
        except Culprit as culprit:
            history.trials[culprit.program] = culprit.trial
            continue
        if not (winner := _first_to_survive(history, ranked) if graph.has_hard_inputs else ranked[0]):
            continue
        if isinstance(built := bench.finish(winner), Built):
            break
        history.trials[winner] = built

    settings = ("deep" if options.search == "deep" else "heuristic", options.limit, options.budget, options.cold_l2)
    counts = (len(history.trials), sum(trial.rejected for trial in history.trials.values()))
    effort = Effort(*settings, len(first), exhausted, settled, *counts, bench.elapsed(), TIMER, gave_up)
    figures = (times[winner], times[first_guess], str(first_guess), history.trials[winner].error)
    recipe = Recipe.of(winner, context.sources[winner.source].version, context.is_listed(winner))
    searched = versions(sources, graph, options)
    wrong = sum(trial.reason.startswith(_ON_HARD_INPUTS) for trial in history.trials.values())
    caveats = (f"{wrong} faster plan(s) were wrong on very negative scores",) if wrong else ()
    winner = winner.amended(graph, built.is_mended, built.is_fenced)
    return Result(winner, built, *figures, history.kept_trials(), effort, recipe, searched, caveats)


def _rank(history: History, runners: list[Program], first_guess: Program) -> tuple[list[Program], dict[Program, float]]:
    """Race the programs. Returns them best first, and their times: fresh for the winner and a quick first guess."""
    known_us = {program: history.trials[program].time_us or 0 for program in runners}
    samples = race(history.bench, runners, {program: us for program, us in known_us.items() if us >= SLOW_US})
    times = {program: median(values) for program, values in samples.items()}
    for program in runners:
        history.note(program, time_us=times[program], samples=len(samples[program]))
    workspace = {program: history.trials[program].workspace_bytes for program in runners}
    ranked = ranking(times, workspace, first_guess)
    finalists = (ranked[0], first_guess) if times[first_guess] < SLOW_US else (ranked[0],)
    final = retime(history.bench, {program: times[program] for program in finalists})
    return list(dict.fromkeys([ranking(final, workspace, first_guess)[0], *ranked])), times | final


def _rebuilt(winner: Program, context: Context) -> Program | None:
    """An earlier winner as its source makes it today, or else as it was stored. None if it must not be tried."""
    if not (source := context.sources.get(winner.source)):
        return None
    if (program := context.rebuild(Recipe.of(winner, 0))) and program.variant == winner.variant:
        return program
    for kernel in winner.kernels:
        if kernel.name in source.mended or (kernel.weights_only and not context.options.constant_weights):
            return None
    return winner


def _by_promise(context: Context, sources: Iterable[str]) -> list[Candidate]:
    return sorted((each for name in sources for each in context.offered_by(name)), key=lambda each: -each.promise)


def _by_promise_when_asked(context: Context) -> Iterator[Candidate]:
    yield from _by_promise(context, context.sources)


def _first_guess(context: Context) -> list[Program]:
    """The first listed plan that works. None past one that was too slow, since other sources then promise more."""
    for program in context.listed:
        if context.history.works(program):
            return [program]
        if context.history.trials[program].outcome == "slow":
            break
    return []


def _most_promising(context: Context) -> tuple[list[Program], bool]:
    """The first guess, then the most promising that work, `limit` in all. Also whether every candidate was tried."""
    history, limit = context.history, context.options.limit
    if limit == 1 and (first_guess := _first_guess(context)):
        return first_guess, False
    rest = _with_kernels_compiled(context, _by_promise(context, context.sources), limit)
    first_guess = _first_guess(context)  # while those compile
    if first_guess and history.out_of_time():
        return first_guess, False
    working = _first_to_work(history, itertools.chain(first_guess, rest), limit)
    return working, all(program in history.trials for program in rest)


def first_to_try(bench: Bench, graph: Computation, options: Options, sources: Sequence[Source]) -> list[Program]:
    """What a light search will check if all of it works, and no neighbour is tuned. It only asks for lists."""
    context = Context(graph, options, History(bench, options, ()), sources)
    programs = itertools.chain(context.listed[:1], context.programs(_by_promise(context, context.sources)))
    found: list[Program] = []
    for program in programs:
        if program not in found:
            found.append(program)
        if len(found) == options.limit:
            break
    return found


def _with_kernels_compiled(context: Context, candidates: list[Candidate], count: int) -> Iterator[Program]:
    """The candidates' programs. The kernels of the first `count` (0 for all) start to compile side by side."""
    context.compile_ahead(candidates[: count or None])
    return context.programs(candidates)


def _first_to_work(history: History, programs: Iterable[Program], limit: int) -> list[Program]:
    """Check programs until `limit` work (0 for all), or time is up and one does."""
    working: list[Program] = []
    for program in programs:
        if program not in working and history.works(program):
            working.append(program)
        if working and (len(working) == limit or history.out_of_time()):
            break
    return working


def _first_to_survive(history: History, ranked: list[Program]) -> Program | None:
    """The best plan that is also right on the hard inputs. Those before it are thrown out."""
    for program in ranked:
        trial = history.bench.stress(program)
        if trial is None or trial.outcome == "ok":
            return program
        history.note(program, outcome=trial.outcome, reason=f"{_ON_HARD_INPUTS}, {trial.reason}")
    return None
