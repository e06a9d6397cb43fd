"""Searches recorded on a real GPU, and the Bench that plays them back where there is none."""

import contextlib
import functools
import gzip
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..candidates.forms.fusion import split_program
from ..errors import NoPlanError
from ..hardware import Gpu, Platform, Software
from ..ops import BUILDERS, Graph
from ..ops.kernel import Kernel
from ..program import CudnnStep, Program
from ..search.bench import Built, Engine, Knob, Trial
from ..search.options import Options, Restrictions

RECORDINGS = Path(__file__).parent.with_name("recordings")
RECORDED_ROUNDS = 5
_UNRECORDED = ("build", "it is not recorded")  # stored entries hold these words


def is_unrecorded(trial: Trial) -> bool:
    """Whether a replay passed over the candidate because its recording lacks it. It may well work on a GPU."""
    return (trial.outcome, trial.reason) == _UNRECORDED


class ReplayBench:
    """Answers from a recording, and advances its clock by what each answer took. What it lacks cannot be built."""

    def __init__(self, recording: dict[str, Any], restrictions: Restrictions) -> None:
        if restrictions.deterministic or not restrictions.tf32 or restrictions.constant_weights:
            raise NoPlanError(
                f"{recording['name']} was not recorded with deterministic, tf32=False or constant_weights"
            )
        self._graph = BUILDERS[recording["op"]](**recording["arguments"])
        self._gpu = Gpu(**recording["gpu"])
        self._answers, self._restrictions = recording["answers"], restrictions
        self._times: dict[Program, Iterator[float]] = {}
        self._due: dict[Program, float] = {}  # when each program that is being compiled will be ready
        self._clock = 0.0

    def _answer(self, question: str, *about: object, default: Any = None, share: float = 1) -> Any:
        answer, seconds = self._answers.get(" ".join([question, *map(str, about)]), (default, 0.0))
        self._clock += seconds * share
        return answer

    def candidates(self) -> list[Program]:
        plain, split = Program.plain(self._graph, CudnnStep(0)), split_program(self._graph)
        return [
            (split if split and marked else plain).with_plan(CudnnStep.of(engine, dict(knobs)))
            for engine, knobs, *marked in self._answer("listed")
        ]

    def gpu(self) -> Gpu:
        return self._gpu

    def listed(self, inner: Graph) -> list[CudnnStep]:
        return [CudnnStep.of(engine, dict(knobs)) for engine, knobs in self._answer("listed", inner, default=[])]

    def engines(self, inner: Graph | None) -> list[Engine]:
        engines = self._answer("engines", inner, default=[])
        return [Engine(number, tuple(Knob(*knob) for knob in knobs), compiled) for number, knobs, compiled in engines]

    def compile_ahead(self, kernels: Sequence[Kernel]) -> None:
        if kernels:
            self._answer("kernels")

    def compilers(self) -> int:
        return self._answer("compilers", default=1)

    def start_compiling(self, programs: Sequence[Program]) -> None:
        self._due |= {each: self._clock + self._answers.get(f"compile {each}", (None, 0))[1] for each in programs}

    def compiled(self, wait_s: float) -> list[Program]:
        self._clock = max(self._clock, min([self._clock + wait_s, *self._due.values()]))
        ready = [program for program, due in self._due.items() if due <= self._clock]
        self._due = {program: due for program, due in self._due.items() if due > self._clock}
        return ready

    def check(self, program: Program, patience_s: float = math.inf) -> Trial:
        trial = Trial(str(program), *self._answer("check", program, default=_UNRECORDED))
        if reason := self._restrictions.workspace_fault(trial.workspace_bytes):
            return Trial(trial.candidate, "excluded", reason)
        return trial

    def time(self, programs: Sequence[Program], rounds: int) -> list[list[float]]:
        return [self._time_one(program, rounds) for program in programs]

    def _time_one(self, program: Program, rounds: int) -> list[float]:
        times = self._answer("time", program, share=rounds / RECORDED_ROUNDS)
        return list(itertools.islice(self._times.setdefault(program, itertools.cycle(times)), rounds))

    def stress(self, program: Program) -> Trial | None:
        fields = self._answer("stress", program)
        return Trial(str(program), *fields) if fields else None

    def finish(self, program: Program) -> Built:
        needs = Restrictions(self.check(program).workspace_bytes, forms=bool(program.form))
        return Built((b"",) * len(program.steps), needs, "reference")

    def elapsed(self) -> float:
        return self._clock


class Replay:
    """A folder of recordings, in the place of a GPU. What it stores is of kind "replay", and can never be served."""

    def __init__(self, folder: Path = RECORDINGS) -> None:
        recordings = [json.loads(gzip.decompress(path.read_bytes())) for path in sorted(folder.glob("*.json.gz"))]
        self.recordings = {BUILDERS[recording["op"]](**recording["arguments"]): recording for recording in recordings}

    @functools.cached_property
    def platform(self) -> Platform:
        [(gpu, software)] = {(Gpu(**r["gpu"]), Software(**r["software"])) for r in self.recordings.values()}
        return Platform(gpu, software, "replay")

    def open_bench(self, graph: Graph, options: Options) -> contextlib.AbstractContextManager[ReplayBench]:
        if graph not in self.recordings:
            raise NoPlanError(f"there is no recording of {graph!r}; give --replay no file to tune the recorded graphs")
        if options.cold_l2:
            raise NoPlanError("the recordings were timed with a warm L2 cache")
        return contextlib.nullcontext(ReplayBench(self.recordings[graph], options.restrictions))
