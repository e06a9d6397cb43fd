"""What the page shows, as plain data. Serialized plans and kernel sources are never part of it."""

import base64
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..cache import Store, choose
from ..cache.entry import Entry
from ..cache.maintenance import existing
from ..errors import ArgumentError
from ..hardware import Platform
from ..ops import describe
from ..search.bench import Trial
from ..search.options import Restrictions
from ..search.search import Result

# Measurements in a reason. Whole numbers are left alone, since they are mostly error codes and signals.
_FIGURE = re.compile(r"\b\d+(?:\.\d+)?e[-+]\d+|\b\d+\.\d+|\b\d+(?= bytes)")


def collect(store: Store) -> dict[str, Any]:
    """One row for each graph, platform and set of restrictions."""
    found = [(entry.platform, _row(entry)) for entry in _chosen(existing(store))]
    if not found:
        raise ArgumentError(f"there is no plan in {store.location} to report on; run `fe-tuner tune` first")
    platforms = sorted({platform for platform, _ in found}, key=_platform_order)
    return {
        "cache": store.location.name,  # not the whole path, since pages get passed round
        "platforms": [_platform(platform) for platform in platforms],
        "rows": [row | {"platform": platforms.index(platform)} for platform, row in found],
    }


def _chosen(store: Store) -> Iterator[Entry]:
    # Entries hold megabytes of native code, so only one graph's are in memory at a time.
    for key in store.problem_keys():
        rivals = defaultdict(list)
        for entry in store.entries(key):
            rivals[entry.platform, entry.restrictions].append(entry)
        yield from filter(None, map(choose.best, rivals.values()))


def _platform_order(platform: Platform) -> tuple[object, ...]:
    version = [int(number) for number in re.findall(r"\d+", platform.software.cudnn)]
    return platform.kind, platform.gpu, version, platform.software


def _platform(platform: Platform) -> dict[str, Any]:
    gpu, software, kind = platform
    return {"gpu": gpu.model, "cudnn": software.cudnn, "label": f"{gpu}, {software}", "replay": kind == "replay"}


def _row(entry: Entry) -> dict[str, Any]:
    result, what = entry.result, describe(entry.problem)
    return {
        "name": entry.name or what,
        "key": entry.key,
        "op": entry.problem["op"],
        "what": what,
        "restrictions": _restrictions(entry.restrictions),
        "time_us": round(result.time_us, 3),
        "default_time_us": round(result.default_time_us, 3),
        "form": result.program.form,
        "tried": result.effort.tried,
        "rejected": result.effort.rejected,
        "cold_l2": result.effort.cold_l2,
        "caveats": result.caveats,
        "details": _packed(details(entry)),
    }


def _restrictions(restrictions: Restrictions) -> str:
    defaults = Restrictions()._asdict()
    return ", ".join(f"{name}={value}" for name, value in restrictions._asdict().items() if value != defaults[name])


def _packed(value: Any) -> str:
    """Compress trials, which are most of the page. The page unpacks a graph's when it is opened."""
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()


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
        "failures": _failures(result.trials),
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


def _failures(trials: Iterable[Trial]) -> list[dict[str, Any]]:
    """The failed trials, grouped by reasons that differ only in their figures. Wrong answers and crashes first."""
    groups = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: not (trial.rejected or trial.dangerous)):
        if trial.outcome != "ok":
            groups[trial.outcome, _FIGURE.sub("…", trial.reason)].append(trial)
    return [
        {
            "outcome": outcome,
            "reason": pattern if len({trial.reason for trial in group}) > 1 else group[0].reason,
            "candidates": [[trial.candidate, trial.reason] for trial in group],
        }
        for (outcome, pattern), group in groups.items()
    ]
