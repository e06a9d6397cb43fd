"""Searches recorded on a real GPU, and the Bench that plays them back where there is none."""

import contextlib
import functools
import gzip
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .cache.entry import Gpu, Platform, Software
from .errors import NoPlanError
from .forms.fusion import split_program
from .forms.program import CudnnStep, Program
from .ops import BUILDERS, Graph
from .ops.kernel import Kernel
from .search.bench import Built, DeepBench, Engine, Knob, Trial
from .search.options import Options, Restrictions

RECORDINGS = Path(__file__).with_name("recordings")
_RECORDED_ROUNDS = 5


def new_recording(name: str, graph: Graph, platform: Platform) -> dict[str, Any]:
    where = {"gpu": platform.gpu._asdict(), "software": platform.software._asdict()}
    return {"name": name, "op": graph.op, "arguments": graph.arguments, **where, "answers": {}}


def write_recording(path: Path, recording: dict[str, Any]) -> None:
    path.write_bytes(gzip.compress(json.dumps(recording, separators=(",", ":")).encode(), mtime=0))


class ReplayBench:
    """Answers from a recording, and advances its clock by what each answer took.

    With a `live` bench, it adds what the recording lacks. Without, such a candidate counts as one that cannot be built.
    """

    def __init__(self, recording: dict[str, Any], restrictions: Restrictions, live: DeepBench | None = None) -> None:
        if restrictions.deterministic or not restrictions.tf32 or restrictions.constant_weights:
            raise NoPlanError(
                f"{recording['name']} was not recorded with deterministic, tf32=False or constant_weights"
            )
        self._graph = BUILDERS[recording["op"]](**recording["arguments"])
        self._answers, self._restrictions, self._live = recording["answers"], restrictions, live
        self._times: dict[Program, Iterator[float]] = {}
        self._due: dict[Program, float] = {}  # when each program that is being compiled will be ready
        self._clock = 0.0

    def _answer(self, question: str, ask: Callable[[DeepBench], Any], default: Any = None, share: float = 1) -> Any:
        if question not in self._answers and self._live:
            started = self._live.elapsed()
            self._answers[question] = [
                json.loads(json.dumps(ask(self._live))),
                round(self._live.elapsed() - started, 4),
            ]
        answer, seconds = self._answers.get(question, (default, 0.0))
        self._clock += seconds * share
        return answer

    def candidates(self) -> list[Program]:
        def ask(live: DeepBench) -> list[tuple[Any, ...]]:
            steps = (program.cudnn_step for program in live.candidates())
            return [(*step[:2], *["split"] * bool(step.graph)) for step in steps]

        plain, split = Program.plain(self._graph, CudnnStep(0)), split_program(self._graph)
        return [
            (split if split and marked else plain).with_plan(CudnnStep.of(engine, dict(knobs)))
            for engine, knobs, *marked in self._answer("listed", ask)
        ]

    def listed(self, inner: Graph) -> list[CudnnStep]:
        steps = self._answer(f"listed {inner}", lambda live: [step[:2] for step in live.listed(inner)], [])
        return [CudnnStep.of(engine, dict(knobs)) for engine, knobs in steps]

    def engines(self, inner: Graph | None) -> list[Engine]:
        engines = self._answer(f"engines {inner}", lambda live: live.engines(inner), [])
        return [Engine(number, tuple(Knob(*knob) for knob in knobs), compiled) for number, knobs, compiled in engines]

    def compile_ahead(self, kernels: Sequence[Kernel]) -> None:
        if kernels:
            self._answer("kernels", lambda live: live.compile_ahead(kernels))

    def compilers(self) -> int:
        return self._answer("compilers", lambda live: live.compilers(), 1)

    def start_compiling(self, programs: Sequence[Program]) -> None:
        if self._live and (new := [program for program in programs if f"compile {program}" not in self._answers]):
            started = self._live.elapsed()
            self._live.start_compiling(new)
            while not all(f"compile {program}" in self._answers for program in new):
                for program in self._live.compiled(1.0):
                    self._answers[f"compile {program}"] = [None, round(self._live.elapsed() - started, 4)]
        self._due |= {
            program: self._clock + self._answers.get(f"compile {program}", (None, 0))[1] for program in programs
        }

    def compiled(self, wait_s: float) -> list[Program]:
        self._clock = max(self._clock, min([self._clock + wait_s, *self._due.values()]))
        ready = [program for program, due in self._due.items() if due <= self._clock]
        self._due = {program: due for program, due in self._due.items() if due > self._clock}
        return ready

    def check(self, program: Program) -> Trial:
        fields = self._answer(
            f"check {program}", lambda live: live.check(program)[1:5], ["build", "it is not recorded"]
        )
        trial = Trial(str(program), *fields)
        if reason := self._restrictions.workspace_fault(trial.workspace_bytes):
            return Trial(trial.candidate, "excluded", reason)
        return trial

    def time(self, programs: Sequence[Program], rounds: int) -> list[list[float]]:
        return [self._time_one(program, rounds) for program in programs]

    def _time_one(self, program: Program, rounds: int) -> list[float]:
        def ask(live: DeepBench) -> list[float]:
            return [round(time, 2) for time in live.time([program], _RECORDED_ROUNDS)[0]]

        times = self._answer(f"time {program}", ask, share=rounds / _RECORDED_ROUNDS)
        return list(itertools.islice(self._times.setdefault(program, itertools.cycle(times)), rounds))

    def stress(self, program: Program) -> Trial | None:
        fields = self._answer(f"stress {program}", lambda live: (live.stress(program) or ())[1:5])
        return Trial(str(program), *fields) if fields else None

    def finish(self, program: Program) -> Built:
        needs = Restrictions(self.check(program).workspace_bytes, forms=bool(program.form))
        return Built((b"",) * len(program.steps), needs, "reference")

    def elapsed(self) -> float:
        return self._clock


class Replay:
    """Stands where a GPU would. What it stores is of kind "replay", and can never be served."""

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
