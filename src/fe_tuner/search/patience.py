"""How long a search waits for a candidate's first run. Some of cuDNN's plans take minutes."""

import math

from ..ops import Graph
from ..ops.conv.graph import Convolution
from ..program import Program
from .bench import Trial

SLOW_US = 100_000  # a run this long is timed well enough by its check
_LEAST_S = 2.0  # about what it costs to replace the worker that is stopped
_RISKY_MULTIPLIES = 2e12


def may_have_very_slow_plans(graph: Graph) -> bool:
    """Whether it is a huge convolution to a kernel that fills whole tiles of channels."""
    if not isinstance(graph := graph.plain, Convolution):
        return False
    tile = graph.filters * graph.channels
    if graph.groups == 1:
        tile = max(64, graph.filters) * max(32, graph.channels)
    places = math.prod(graph.response_shape) // graph.filters
    return places * math.prod(graph.filter_shape[2:]) * tile > _RISKY_MULTIPLIES


class Patience:
    def __init__(self) -> None:
        self.has_met_a_slow_run = False
        self._best_s = math.inf  # 0 once a candidate works that is not slow
        self._stopped: dict[Program, float] = {}  # the seconds that each outlasted

    def seconds_for(self, program: Program) -> float:
        """Twice the best run so far, and a little. Until one works, each stopped candidate doubles it."""
        if self._best_s < math.inf:
            return _LEAST_S + 2 * self._best_s
        if program in self._stopped:
            return math.inf
        return _LEAST_S * 2 ** (1 + len(self._stopped))

    def note(self, program: Program, trial: Trial, given_s: float = _LEAST_S) -> None:
        self._stopped.pop(program, None)
        if trial.outcome == "slow":
            self._stopped[program] = given_s
        if trial.outcome == "ok":
            self._best_s = min(self._best_s, (trial.time_us or 0) / 1e6)
        if trial.outcome == "slow" or trial.time_us:
            self.has_met_a_slow_run = True

    def stopped_too_soon(self) -> Program | None:
        """A stopped candidate that was given less time than the best takes, and so may be the fastest."""
        return next((program for program, given_s in self._stopped.items() if given_s < self._best_s), None)
