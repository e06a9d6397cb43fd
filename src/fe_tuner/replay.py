"""Searches recorded on a real GPU, and the Bench that plays them back where there is none."""

import contextlib
import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .cache.entry import Gpu, Platform, Software
from .errors import NoPlanError
from .forms.program import Program
from .ops import BUILDERS, Graph
from .search.bench import Bench, Built, Trial
from .search.options import Options, Restrictions

RECORDINGS = Path(__file__).with_name("recordings")
_RECORDED_ROUNDS = 25


def record(bench: Bench, name: str, graph: Graph, platform: Platform) -> dict[str, Any]:
    """Everything that a search could ask of the bench, for every listed plan."""
    candidates: dict[Program, dict[str, Any]] = {}
    for program in dict.fromkeys(bench.candidates()):
        started = bench.elapsed()
        trial = bench.check(program)
        seconds = round(bench.elapsed() - started, 4)
        candidates[program] = {"program": program.to_json(), "trial": trial._asdict(), "seconds": seconds}
    working = [program for program, candidate in candidates.items() if candidate["trial"]["outcome"] == "ok"]
    for program, times in zip(working, bench.time(working, _RECORDED_ROUNDS)):
        candidates[program]["times_us"] = [round(time, 2) for time in times]
    for program in working:
        if stressed := bench.stress(program):
            candidates[program]["stress"] = stressed._asdict()
    return {
        "name": name,
        "op": graph.op,
        "arguments": graph.arguments,
        "gpu": platform.gpu._asdict(),
        "software": platform.software._asdict(),
        "candidates": list(candidates.values()),
    }


class ReplayBench:
    """Its clock advances by what the recorded work took."""

    def __init__(self, recording: dict[str, Any], restrictions: Restrictions) -> None:
        if restrictions.deterministic or not restrictions.tf32:
            raise NoPlanError(f"{recording['name']} was not recorded with deterministic or tf32=False")
        self._restrictions = restrictions
        self._recorded = {Program.from_json(candidate["program"]): candidate for candidate in recording["candidates"]}
        self._times = {program: itertools.cycle(c.get("times_us", ())) for program, c in self._recorded.items()}
        self._clock = 0.0

    def candidates(self) -> list[Program]:
        return list(self._recorded)

    def check(self, program: Program) -> Trial:
        if program not in self._recorded:
            return Trial(str(program), "build", "it is not in the recording")
        self._clock += self._recorded[program]["seconds"]
        trial = Trial(**self._recorded[program]["trial"])
        if reason := self._restrictions.workspace_fault(trial.workspace_bytes):
            return Trial(trial.candidate, "excluded", reason)
        return trial

    def time(self, programs: Sequence[Program], rounds: int) -> list[list[float]]:
        times = [list(itertools.islice(self._times[program], rounds)) for program in programs]
        self._clock += sum(map(sum, times)) / 1e6
        return times

    def stress(self, program: Program) -> Trial | None:
        stressed = self._recorded[program].get("stress")
        return Trial(**stressed) if stressed else None

    def finish(self, program: Program) -> Built:
        workspace_bytes = self._recorded[program]["trial"]["workspace_bytes"]
        return Built((b"",) * len(program.steps), Restrictions(workspace_bytes, forms=False), "reference")

    def elapsed(self) -> float:
        return self._clock


class Replay:
    """Stands where a GPU would. What it stores is of kind "replay", and can never be served."""

    def __init__(self, folder: Path = RECORDINGS) -> None:
        recordings = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
        self.recordings = {BUILDERS[recording["op"]](**recording["arguments"]): recording for recording in recordings}

    @functools.cached_property
    def platform(self) -> Platform:
        [(gpu, software)] = {(Gpu(**r["gpu"]), Software(**r["software"])) for r in self.recordings.values()}
        return Platform(gpu, software, "replay")

    def open_bench(self, graph: Graph, options: Options) -> contextlib.AbstractContextManager[Bench]:
        if graph not in self.recordings:
            raise NoPlanError(f"there is no recording of {graph!r}; give --replay no file to tune the recorded graphs")
        return contextlib.nullcontext(ReplayBench(self.recordings[graph], options.restrictions))
