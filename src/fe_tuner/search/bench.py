"""The seam between the search and the hardware. A Bench takes and returns plain data."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from ..forms.program import Program
from .options import Restrictions

Outcome = Literal["ok", "excluded", "build", "memory", "run", "overrun", "wrong"]


class Trial(NamedTuple):
    """What became of one candidate."""

    candidate: str
    outcome: Outcome
    reason: str = ""
    workspace_bytes: int = 0
    error: float | None = None  # relative to the check's scale
    time_us: float | None = None
    samples: int = 0

    @property
    def rejected(self) -> bool:
        """Whether it ran and the checker threw it out."""
        return self.outcome in ("wrong", "overrun")


class Built(NamedTuple):
    """The winner, ready to be stored."""

    blobs: tuple[bytes, ...]  # one per step; empty where the step must be rebuilt
    needs: Restrictions
    check: Literal["reference", "agreement", "none"]


class Bench(Protocol):
    """Runs candidates for one graph, under one set of restrictions."""

    def candidates(self) -> list[Program]:
        """cuDNN's list, best guess first. It may have repeats."""

    def check(self, program: Program) -> Trial:
        """Build the program, run it once on its own, and check the result."""

    def time(self, programs: Sequence[Program], rounds: int) -> list[list[float]]:
        """Run checked programs in turns. Returns `rounds` times in µs for each."""

    def stress(self, program: Program) -> Trial | None:
        """Check a program on the graph's hard inputs, if it has any. No timing may follow."""

    def finish(self, program: Program) -> Built: ...

    def elapsed(self) -> float:
        """Seconds since the bench was opened."""
