"""The settings of a search."""

import logging
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import arguments
from ..ops.graph import Computation, Graph

log = logging.getLogger("fe_tuner")

DEEP_BUDGET_S = 3.0
SLOW_BUDGET_S = 30.0  # of a search with a limit and no budget, once it has met a slow run
TIMER = 2  # raised when times stop being comparable with stored ones. Timer 1 ran a call back to back


def tf32_is_overridden() -> bool:
    """Whether NVIDIA's own switch forbids TF32 in this process. Its libraries obey it, and so must our kernels."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


class Restrictions(NamedTuple):
    """What a request lets a plan use. Also, for a plan, the tightest request that it satisfies."""

    max_workspace: int | None = None
    deterministic: bool = False
    tf32: bool = True
    forms: bool = True
    constant_weights: bool = False

    def _freedoms(self) -> tuple[float, ...]:
        workspace = math.inf if self.max_workspace is None else self.max_workspace
        return (not self.deterministic, self.tf32, self.forms, self.constant_weights, workspace)

    @property
    def looseness(self) -> tuple[float, float]:
        *flags, workspace = self._freedoms()
        return sum(flags), workspace

    def workspace_fault(self, workspace_bytes: int) -> str | None:
        if self.max_workspace is None or workspace_bytes <= self.max_workspace:
            return None
        return f"it needs {workspace_bytes} bytes of workspace, over max_workspace ({self.max_workspace})"

    def forbids(self, needs: "Restrictions") -> list[str]:
        """What a plan with these needs uses and this request does not permit."""
        uses = ("nondeterminism", "TF32", "an equivalent form", "constant weights")
        described = (*uses, f"{needs.max_workspace} bytes of workspace")
        return [use for use, given, needed in zip(described, self._freedoms(), needs._freedoms()) if needed > given]


class Options(NamedTuple):
    limit: int = 10
    search: str = "heuristic"  # or "deep"; or, only for on_miss, "nearest"
    budget: float | None = None
    force: bool = False
    max_workspace: int | None = None
    deterministic: bool = False
    tf32: bool = True
    forms: bool = True
    constant_weights: bool = False
    cold_l2: bool = False

    @property
    def restrictions(self) -> Restrictions:
        return Restrictions(*(getattr(self, name) for name in Restrictions._fields))

    def updated(self, **values: Any) -> "Options":
        """These options with others, which are checked, in their place."""
        return self._replace(**{name: _CHECKS[name](name, value) for name, value in values.items()})

    def pointless_for(self, graph: Computation) -> dict[str, str]:
        """The settings that cannot apply to this graph, and why."""
        reasons = {}
        if not self.tf32 and not graph.can_use_tf32:
            reasons["tf32"] = "it applies to float32 arithmetic only"
        if self.constant_weights and not graph.has_weights:
            reasons["constant_weights"] = "it applies to a builder's graph that takes a filter"
        return reasons

    def without(self, names: Iterable[str]) -> "Options":
        return self._replace(**{name: self._field_defaults[name] for name in names})

    def applied_to(self, graph: Computation) -> "Options":
        """Drop what cannot apply to this graph, with a warning, so that equal requests compare equal."""
        pointless = self.pointless_for(graph)
        for name, reason in pointless.items():
            log.warning("%s=%s has no effect on %s: %s", name, getattr(self, name), graph.op, reason)
        options = self.without(pointless)
        if graph.can_use_tf32 and tf32_is_overridden():
            options = options._replace(tf32=False)
        if self.search == "deep" and not isinstance(graph, Graph):
            log.warning("search='deep' needs a worker process, which a pygraph cannot enter; timing every listed plan")
            return options._replace(search="heuristic", limit=0)
        if self.search == "deep" and self.budget is None:
            return options._replace(budget=DEEP_BUDGET_S)
        return options


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "limit": lambda name, value: arguments.integer(name, value, 0),
    "search": lambda name, value: arguments.choice(name, value, {"heuristic": "heuristic", "deep": "deep"}),
    "budget": _optional(arguments.seconds),
    "max_workspace": _optional(arguments.byte_count),
    **dict.fromkeys(("force", "deterministic", "tf32", "forms", "constant_weights", "cold_l2"), arguments.flag),
}


class Effort(NamedTuple):
    """How hard a search really looked."""

    search: str
    limit: int
    budget: float | None
    cold_l2: bool
    timed: int  # candidates that worked and were timed, as far as `limit` counts them
    exhausted: bool  # whether every candidate was tried that needs no deep search
    settled: bool  # whether a deep search ran out of things to try, and not of time
    tried: int
    rejected: int  # by the checker
    seconds: float
    timer: int
    gave_up: bool  # whether slow candidates ended it, though it had no budget

    def covers(self, options: Options) -> bool:
        """Whether a search with these options would look no further."""
        no_more_time = options.budget is not None and options.budget <= (self.budget or 0)
        if options.search == "deep" and not (self.search == "deep" and (self.settled or no_more_time)):
            return False
        if self.gave_up and options.limit and (options.budget or 0) <= SLOW_BUDGET_S:
            return True
        cut_short = self.limit == 0 or self.timed < self.limit
        return self.exhausted or 0 < options.limit <= self.timed or (cut_short and no_more_time)

    @property
    def thoroughness(self) -> tuple[float, ...]:
        depth = 0 if self.search != "deep" else math.inf if self.settled else self.budget or 0
        return depth, math.inf if self.exhausted else self.timed
