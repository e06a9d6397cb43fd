"""The Bench that forwards to a worker, and replaces the worker when a candidate takes it down."""

import atexit
import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import NoPlanError
from ..forms.program import CudnnStep, Program
from ..ops import Graph
from ..ops.kernel import Kernel
from ..search.bench import Built, Engine, Trial
from .process import Lost, Worker

Opener = Callable[[], contextlib.AbstractContextManager[Any]]  # must be picklable


class Deadlines(NamedTuple):
    open_s: float = 300.0
    candidate_s: float = 30.0  # to build and run one


_idle: dict[Hashable, Worker] = {}  # kept for the next search, since a start takes seconds


class WorkerBench:
    def __init__(self, opener: Opener, worker: Worker | None, deadlines: Deadlines) -> None:
        self._opener, self._deadlines = opener, deadlines
        self.worker = worker
        self._opened = False
        self._started = time.perf_counter()

    def _ready(self) -> Worker:
        if self.worker is None or not self.worker.alive:
            self.worker, self._opened = Worker(), False
        if not self._opened:
            try:
                self.worker.call(self._deadlines.open_s, "open", self._opener)
            except Lost as lost:
                raise NoPlanError(f"listing the plans and preparing their check failed: {lost}") from None
            self._opened = True
        return self.worker

    def start(self) -> None:
        """The budget pays for opening the bench, and not for starting a process."""
        spent = self._ready().call(self._deadlines.open_s, "elapsed")
        self._started = time.perf_counter() - spent

    def _trial(self, method: str, program: Program) -> Any:
        try:
            return self._ready().call(self._deadlines.candidate_s, method, program)
        except Lost as lost:
            return Trial(str(program), lost.outcome, str(lost))

    def _ask(self, candidates: int, method: str, *arguments: Any) -> Any:
        """For calls with no single culprit. A fault may have been left by an earlier candidate, so try twice."""
        for _ in range(2):
            try:
                return self._ready().call(self._deadlines.candidate_s * candidates, method, *arguments)
            except Lost as lost:
                reason = str(lost)
        raise NoPlanError(f"two workers were lost in the search's step {method!r}: {reason}")

    def candidates(self) -> list[Program]:
        return self._ask(1, "candidates")

    def listed(self, inner: Graph) -> list[CudnnStep]:
        try:
            return self._ready().call(self._deadlines.candidate_s, "listed", inner)
        except Lost:
            return []

    def engines(self, inner: Graph | None) -> list[Engine]:
        try:
            return self._ready().call(self._deadlines.candidate_s, "engines", inner)
        except Lost:
            return []

    def compile_ahead(self, kernels: Sequence[Kernel]) -> None:
        self._ask(1 + len(kernels), "compile_ahead", kernels)

    def check(self, program: Program) -> Trial:
        return self._trial("check", program)

    def time(self, programs: Sequence[Program], rounds: int) -> list[list[float]]:
        return self._ask(len(programs) + rounds, "time", programs, rounds)

    def stress(self, program: Program) -> Trial | None:
        return self._trial("stress", program)

    def finish(self, program: Program) -> Built:
        return self._ask(2, "finish", program)

    def elapsed(self) -> float:
        return time.perf_counter() - self._started


@contextlib.contextmanager
def open_worker_bench(
    opener: Opener,
    place: Hashable,
    lock: contextlib.AbstractContextManager[Any] | None = None,
    deadlines: Deadlines | None = None,
) -> Iterator[WorkerBench]:
    """Searches with the same `place`, such as a GPU's number, reuse one worker."""
    with lock or contextlib.nullcontext():
        bench = WorkerBench(opener, _idle.pop(place, None), deadlines or Deadlines())
        try:
            bench.start()
            yield bench
        finally:
            with contextlib.suppress(Lost):
                if bench.worker and bench.worker.alive:
                    bench.worker.call(Deadlines().candidate_s, "close")
                    _idle[place] = bench.worker


@atexit.register
def stop_idle_workers() -> None:
    while _idle:
        _idle.popitem()[1].stop()
