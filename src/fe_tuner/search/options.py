"""The settings of a search."""

import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import arguments
from ..ops.graph import Computation

log = logging.getLogger("fe_tuner")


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
    search: str = "heuristic"
    budget: float | None = None
    force: bool = False
    max_workspace: int | None = None
    deterministic: bool = False
    tf32: bool = True
    forms: bool = True
    constant_weights: bool = False

    @property
    def restrictions(self) -> Restrictions:
        return Restrictions(*(getattr(self, name) for name in Restrictions._fields))

    def updated(self, **values: Any) -> "Options":
        """These options with others, which are checked, in their place."""
        return self._replace(**{name: _CHECKS[name](name, value) for name, value in values.items()})

    def applied_to(self, graph: Computation) -> "Options":
        """Drop what cannot apply to this graph, with a warning, so that equal requests compare equal."""
        options = self
        if not self.tf32 and not graph.can_use_tf32:
            log.warning("tf32=False has no effect on %s: it applies to float32 arithmetic only", graph.op)
            options = options._replace(tf32=True)
        if self.search == "deep":
            log.warning("search='deep' is not available in this version; timing every listed plan within the budget")
            options = options._replace(search="heuristic", limit=0, budget=self.budget or 3.0)
        return options


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "limit": lambda name, value: arguments.integer(name, value, 0),
    "search": lambda name, value: arguments.choice(name, value, {"heuristic": "heuristic", "deep": "deep"}),
    "budget": _optional(arguments.seconds),
    "max_workspace": _optional(arguments.byte_count),
    **dict.fromkeys(("force", "deterministic", "tf32", "forms", "constant_weights"), arguments.flag),
}


class Effort(NamedTuple):
    """How hard a search really looked."""

    limit: int
    budget: float | None
    timed: int  # listed plans that worked and were timed
    exhausted: bool  # whether every listed plan was tried
    seconds: float
    search: str = "heuristic"

    def covers(self, options: Options) -> bool:
        """Whether a search with these options would look no further."""
        if self.exhausted or 0 < options.limit <= self.timed:
            return True
        cut_short = self.limit == 0 or self.timed < self.limit
        return cut_short and options.budget is not None and options.budget <= (self.budget or 0)

    @property
    def thoroughness(self) -> tuple[bool, int]:
        return self.exhausted, 0 if self.exhausted else self.timed
