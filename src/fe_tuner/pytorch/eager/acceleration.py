"""The public functions `accelerate`, `undo` and `summary`."""

import functools
import types
from collections import Counter
from typing import Any, NamedTuple

import torch

from ... import arguments
from ...cache import CachePath, open_store
from ...errors import ArgumentError
from ...search.options import Options
from ...workload.misses import misses_file
from ..choose import ON_MISS, Chooser
from ..models import require_module
from ..private import REPLICATE
from ..switches import is_watched
from .copying import PickleNotice, follow_replicas
from .entry_points import calling_methods, parts
from .interception import current
from .router import Router, router_of
from .stand_ins import find_names, replace_in_dynamo

# These are attributes of the module, so that a deep copy gets a copy of them.
_OWN_FORWARD = "_forward_before_fe_tuner"
_NOTICE = "_fe_tuner_notice"


def accelerate(
    model: torch.nn.Module,
    *,
    on_miss: str = "pytorch",
    search: str = "heuristic",
    budget: float | str | None = None,
    max_workspace: int | str | None = None,
    forms: bool = True,
    cache: CachePath = None,
    record_misses: CachePath = None,
) -> torch.nn.Module:
    """Run the model's convolutions and attention on stored plans where those are faster. In place; returns the model.

    A call with no stored plan stays with PyTorch, tries the nearest sizes' plans, is tuned, or raises CacheMiss.
    """
    options = Options().updated(search=search, budget=budget, max_workspace=max_workspace, forms=forms)
    on_miss = arguments.choice("on_miss", on_miss, ON_MISS)
    router = Router(Chooser(options, open_store(cache), on_miss, misses_file(record_misses)))
    undo(model)
    find_names()
    modules, hides_a_forward = {model, *parts(model)}, False
    for module in modules:
        names, kind = vars(module), type(module)
        if "forward" in names and module.forward != types.MethodType(kind.forward, module):
            names[_OWN_FORWARD], hides_a_forward = module.forward, True
        for method in ("forward", *calling_methods(kind)):
            if method == "forward" or names.get(method) in (None, types.MethodType(getattr(kind, method), module)):
                names[method] = types.MethodType(_routed(kind, method, router), module)
        follow_replicas(module)
    notice = PickleNotice(hides_a_forward)  # shared, so that pickling the model warns once
    for module in modules:
        vars(module)[_NOTICE] = notice
    return model


def _routed(kind: type[torch.nn.Module], method: str, router: Router) -> Any:
    """A replacement for a module's method, which runs it with its calls sent to the router."""
    name = router.name  # a string is cheaper for compiled code to guard
    hidden = _OWN_FORWARD if method == "forward" else ""

    def routed(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        own = self.__dict__.get(hidden)
        if own is None:
            own, args = getattr(type(self), method), (self, *args)
        if not torch.compiler.is_dynamo_compiling():
            if current.handler or is_watched():
                return own(*args, **kwargs)
            return router.forward(own, args, kwargs)
        before = replace_in_dynamo(name)
        try:  # after a graph break in here, dynamo leaves this function to Python, and compiles what it calls
            return own(*args, **kwargs)
        finally:
            for file, alias, function in before:
                setattr(file, alias, function)

    # Dynamo counts recompilations, and changes of shape, for each code object.
    routed.__code__ = routed.__code__.replace(co_name=f"{kind.__name__}_{method}_{name}")
    functools.update_wrapper(routed, getattr(kind, method), ("__doc__",), ())  # libraries read its signature
    routed.__name__ = method  # so that pickle stores the class's own method
    routed.router = router  # type: ignore[attr-defined]
    return routed


def undo(model: torch.nn.Module) -> torch.nn.Module:
    """Give every call back to PyTorch. In place; returns the model."""
    require_module(model)
    for names in (module.__dict__ for module in model.modules()):
        if router_of(names.get("forward")) and _OWN_FORWARD in names:
            names["forward"] = names.pop(_OWN_FORWARD)
        for name in [name for name, value in names.items() if router_of(value) or name in (_NOTICE, REPLICATE)]:
            del names[name]
    return model


class Row(NamedTuple):
    graph: str
    runs_on: str  # "plan" or "PyTorch"
    reason: str
    calls: int


class RegionRow(NamedTuple):
    region: str
    is_replayed: bool
    reason: str


class Summary(tuple[Row, ...]):
    regions: tuple[RegionRow, ...] = ()  # those that the backend has compiled

    def __repr__(self) -> str:
        on_plans = sum(row.runs_on == "plan" for row in self)
        lines = (f"  {row.runs_on:7} {row.calls:6} calls  {row.graph}: {row.reason}" for row in self)
        regions = (f"{name} is {'replayed' if yes else 'not replayed'}: {why}" for name, yes, why in self.regions)
        return "\n".join([f"{on_plans} of {len(self)} graphs run on plans", *lines, *regions])


def summary(model: torch.nn.Module) -> Summary:
    """Where each of the model's graphs has gone under `accelerate` or the backend, and why."""
    require_module(model)
    routers = dict.fromkeys(filter(None, (router_of(vars(module).get("forward")) for module in model.modules())))
    routers |= dict.fromkeys(router for router in list(Router.by_name.values()) if router.has_compiled(model))
    if not routers:
        raise ArgumentError("the model is not accelerated, and the backend has not compiled it on a GPU")
    counts: Counter[tuple[str, str, str]] = Counter()
    for passes, calls in (count for router in routers for count in router.counts()):
        for row in passes:
            counts[row] += calls
    found = Summary(Row(*row, calls) for row, calls in counts.items())
    found.regions = tuple(RegionRow(name, *row) for router in routers for name, row in list(router.regions.items()))
    return found
