"""The seam between the search and the hardware. A Bench takes and returns plain data."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

from ..errors import NoPlanError
from ..hardware import Gpu
from ..ops import Graph
from ..ops.kernel import Kernel
from ..program import CudnnStep, Program
from .options import Restrictions

Outcome = Literal["ok", "excluded", "build", "memory", "run", "overrun", "wrong", "crash", "hang", "slow"]


class Trial(NamedTuple):
    """What became of one candidate."""

    candidate: str
    outcome: Outcome
    reason: str = ""
    workspace_bytes: int = 0
    error: float | None = None  # relative to the check's scale
    time_us: float | None = None
    samples: int = 0
    found_s: float = 0.0  # how far into the search it was tried

    @property
    def rejected(self) -> bool:
        """Whether it ran and the checker threw it out."""
        return self.outcome in ("wrong", "overrun")

    @property
    def dangerous(self) -> bool:
        """Whether it cost a worker, so that later searches leave it out."""
        return self.outcome in ("crash", "hang", "slow")


class Culprit(Exception):
    """A program that had passed its check crashed or hung when it was timed."""

    def __init__(self, program: Program, trial: Trial) -> None:
        super().__init__(trial.reason)
        self.program, self.trial = program, trial


def no_plan_error(label: str, trials: Iterable[Trial]) -> NoPlanError:
    by_reason = defaultdict(list)
    for trial in trials:
        by_reason[f"{trial.outcome}: {trial.reason}"].append(trial.candidate)
    lines = "".join(f"\n  {reason}\n    {'; '.join(candidates)}" for reason, candidates in by_reason.items())
    return NoPlanError(f"no plan works for {label}. Tried:{lines}" if lines else f"cuDNN lists no plan for {label}")


class Knob(NamedTuple):
    name: str
    least: int
    most: int
    step: int


class Engine(NamedTuple):
    number: int
    knobs: tuple[Knob, ...]
    compiled: bool  # at run time, which takes from 50 ms to many seconds for each plan


class Built(NamedTuple):
    """The winner, ready to be stored."""

    blobs: tuple[bytes, ...]  # one per step; empty where the step must be rebuilt
    needs: Restrictions
    check: Literal["reference", "agreement", "none"]
    is_mended: bool = False  # whether the plan has `Program.mending`, whose blob follows the steps'
    is_fenced: bool = False  # the same for `Program.fence`, whose blob comes last


class Bench(Protocol):
    """Runs candidates for one graph, under one set of restrictions."""

    def candidates(self) -> list[Program]:
        """cuDNN's list, best guess first. It may have repeats."""

    def check(self, program: Program, patience_s: float = math.inf) -> Trial:
        """Build the program, run it once on its own, and check the result.

        The trial has a time only if the run was slow. A bench that can stop a run does so after `patience_s`.
        """

    def time(self, programs: Sequence[Program], rounds: int) -> list[list[float]]:
        """Run checked programs in turns. Returns `rounds` times in µs for each, or raises Culprit.

        A single round is a quick look, and may be rougher.
        """

    def stress(self, program: Program) -> Trial | None:
        """Check a program on the graph's hard inputs. None if this bench cannot."""

    def finish(self, program: Program) -> Built | Trial:
        """Make the winner ready to be stored. Returns a trial if it fails its last check."""

    def elapsed(self) -> float:
        """Seconds since the bench was opened."""


class DeepBench(Bench, Protocol):
    """A Bench that also reaches past cuDNN's list. `inner` is a form's graph, or None for the graph itself."""

    def gpu(self) -> Gpu: ...

    def listed(self, inner: Graph) -> list[CudnnStep]: ...

    def engines(self, inner: Graph | None) -> list[Engine]: ...

    def compile_ahead(self, kernels: Sequence[Kernel]) -> None:
        """Compile these kernels now, side by side."""

    def compilers(self) -> int:
        """How many plans can be compiled at once, while other candidates are checked and timed."""

    def start_compiling(self, programs: Sequence[Program]) -> None: ...

    def compiled(self, wait_s: float) -> list[Program]:
        """The programs that have become ready since the last call. Waits for one for so long at most."""
