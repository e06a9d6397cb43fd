"""What an opened row shows of one search, as plain data."""

from typing import Any

from ..batch.replay import is_unrecorded
from ..cache.entry import Entry
from ..search.bench import Trial
from ..search.search import Result
from .reasons import failures


def details(entry: Entry) -> dict[str, Any]:
    result = entry.result
    return {
        "plan": str(result.program),
        "check": result.built.check,
        "search": result.effort.search,
        "seconds": round(result.effort.seconds, 2),
        "created": entry.created,
        "kept": len(result.trials),
        "candidates": _candidates(result),
        "failures": failures(trial for trial in result.trials if not is_unrecorded(trial)),
        "unrecorded": [trial.candidate for trial in result.trials if is_unrecorded(trial)],
    }


def _candidates(result: Result) -> list[dict[str, Any]]:
    """The timed trials, fastest first. The winner and the first guess get their final times, as in the table."""
    winner = str(result.program)
    guess = next((t for t in result.trials if t.candidate == result.first_guess), Trial(result.first_guess, "ok"))
    trials = {trial.candidate: trial for trial in result.trials if trial.outcome == "ok" and trial.time_us}
    trials[guess.candidate] = guess._replace(time_us=result.default_time_us)
    trials[winner] = trials.get(winner, Trial(winner, "ok", error=result.error))._replace(time_us=result.time_us)
    return [
        {
            "name": trial.candidate,
            "time_us": round(trial.time_us or 0, 3),
            "workspace_bytes": trial.workspace_bytes,
            "error": trial.error and float(f"{trial.error:.1e}"),
            "winner": trial.candidate == winner,
            "first_guess": trial.candidate == guess.candidate,
        }
        for trial in sorted(trials.values(), key=lambda trial: trial.time_us or 0)
    ]
