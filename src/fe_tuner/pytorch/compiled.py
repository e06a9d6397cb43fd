"""Plans under torch.compile, as the operator `fe_tuner::run`. Imported late, since dynamo loads slowly."""

import itertools
from typing import Any

import torch

from ..ops.graph import digest
from .calls import FUNCTIONS
from .interception import current
from .router import Router
from .routes import Route
from .tensors import empty, laid_out

_routes: dict[str, Route] = {}  # for good, since compiled code names them
_numbers = itertools.count()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(router: str | None, name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Dynamo does not look inside. The compiler after it does, with the strides and dtypes that the call will have."""
    own = getattr(current.handler, "router", None) if router is None else Router.by_name.get(router)
    if own and not torch.compiler.is_exporting():
        return own.compile(FUNCTIONS[name], args, kwargs, _as_operator)
    return FUNCTIONS[name].original(*args, **kwargs)


def _as_operator(route: Route, operands: tuple[torch.Tensor, ...]) -> torch.Tensor:
    result = run(request_for(route), "forward", route.fitted(operands))[0]
    return result[0] if route.call.added_dimensions else result


def request_for(route: Route) -> str:
    """It holds the graphs' keys, so that compiled code that another process has cached can name no other graphs."""
    request = f"{digest([graph.key for graph in route.call.graphs.values()])[:16]}-{next(_numbers)}"
    _routes[request] = route
    return request


def _run(request: str, name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    route = _routes[request]
    with torch.no_grad():
        result = route.run_later(name, *inputs)
    return list(result) if type(result) is tuple else [laid_out(result, route.call.graphs[name].outputs[0])]


def _fake(request: str, name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [empty(wanted, inputs[0].device) for wanted in _routes[request].call.graphs[name].outputs]


def _save(ctx: Any, inputs: tuple[str, str, list[torch.Tensor]], output: list[torch.Tensor]) -> None:
    ctx.request, ctx.name, operands = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*operands, *(output if len(output) > 1 else ()))


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[None, None, list[torch.Tensor | None]]:
    def run_pass(name: str, *tensors: torch.Tensor) -> Any:
        results = run(ctx.request, name, list(tensors))
        return results[0] if len(results) == 1 else results

    if ctx.name != "forward":
        raise NotImplementedError("a compiled plan has no second derivative")
    return None, None, _routes[ctx.request].gradients(run_pass, ctx.saved_tensors, grads[0])


torch.library.define(
    "fe_tuner::run",
    "(str request, str name, Tensor[] inputs) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
torch.library.impl("fe_tuner::run", "default", _run)
torch.library.register_fake("fe_tuner::run", _fake)
torch.library.register_autograd("fe_tuner::run", _backward, setup_context=_save)
run = torch.ops.fe_tuner.run.default
