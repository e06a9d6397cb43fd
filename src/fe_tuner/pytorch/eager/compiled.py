"""Plans under torch.compile, as the operator `fe_tuner::run`. Imported late, since dynamo loads slowly."""

import itertools
import sys
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from ...ops.graph import digest
from .. import native, private, switches, tally
from ..aten import FUNCTIONS
from ..lowering import lower_directly
from ..record import recorder
from ..tensors import empty
from . import interception, signatures
from .interception import current
from .router import Router
from .routes import Differentiable, Route

_routes: dict[str, Route] = {}  # for good, since compiled code names them
_requests: dict[Hashable, str] = {}
_numbers = itertools.count()

# After a model's own graph break, dynamo compiles every function that Python calls. These must not be among them.
_dynamo = private.dynamo()
for _file in (sys.modules[Router.__module__], interception, recorder, signatures, switches, tally) if _dynamo else ():
    _dynamo.skip_module(_file.__name__)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(router: str | None, name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Route a call in compiled code. Dynamo does not look inside, so it runs once strides and dtypes are known."""
    if isinstance(current.handler, recorder.Recorder):
        return current.handler.compile(FUNCTIONS[name], args, kwargs, _dynamo and _dynamo.FunctionalTensor)
    own = getattr(current.handler, "router", None) if router is None else Router.by_name.get(router)
    if own and _dynamo and not torch.compiler.is_exporting():
        return own.compile(FUNCTIONS[name], args, kwargs, as_operators, (_dynamo.FakeTensor, _dynamo.FunctionalTensor))
    return FUNCTIONS[name].original(*args, **kwargs)


def as_operators(route: Route, operands: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Run a route with each pass as an operator. Autograd stays outside, where the compiler resolves it once."""
    run_pass = partial(_trace_pass, route)
    result = Differentiable.apply((route, run_pass, run_pass), *route.fitted(operands))
    return result[0] if route.call.added_dimensions else result


def _trace_pass(route: Route, name: str, *tensors: torch.Tensor) -> Any:
    graph, choice = route.call.graphs[name], route.choices[name]
    # PyTorch's passes stay in the open, for the compiler to fuse. So do those that will be differentiated again.
    if not (choice.plan or choice.miss) or torch.is_grad_enabled():
        return native.convolution(graph, *tensors)
    results = run(request_for(route), name, list(tensors))
    return results[0] if len(results) == 1 else tuple(results)


def request_for(route: Route) -> str:
    """The route's name in compiled code. It holds the graphs' keys, so cached code can name no other graphs."""
    keys = tuple(graph.key for graph in route.call.graphs.values())
    identity = (keys, *route.choices.items(), route.numerics)
    if identity not in _requests:
        request = f"{digest(keys)[:20]}-{next(_numbers)}"
        _routes[request], _requests[identity] = route, request
    return _requests[identity]


def _run(request: str, name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if torch.is_grad_enabled():  # never in compiled code
        return torch.no_grad()(_run)(request, name, inputs)
    result = _routes[request].run_laid_out(name, *inputs)
    return list(result) if type(result) is tuple else [result]


def _fake(request: str, name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [empty(wanted, inputs[0].device) for wanted in _routes[request].call.graphs[name].outputs]


_library = torch.library.Library("fe_tuner", "DEF")
_library.define(
    "run(str request, str name, Tensor[] inputs) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fe_tuner::run", _fake, lib=_library)
run = torch.ops.fe_tuner.run.default
lower_directly(run, _routes)
