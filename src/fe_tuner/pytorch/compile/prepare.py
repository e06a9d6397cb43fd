"""Changes to Dynamo's graph, whose calls are still spelt as the model spells them."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad
from torch.nn import functional

from .. import private
from ..aten import ATTENTION, FUNCTIONS, has_symbolic_sizes
from ..eager import compiled
from ..switches import is_in_a_function, is_transformed, is_under_a_transform
from ..tensors import example_size
from .fusing.upsampling import UPSAMPLE, upsampled
from .nodes import always_equal, name_of

CONVOLUTIONS = {each.original: each for each in FUNCTIONS.values() if each.op == "conv"}


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of its subgraphs too."""
    return (node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes)


def is_a_checkpoint(node: fx.Node) -> bool:
    return name_of(node) == "tag_activation_checkpoint"


def trains(module: fx.GraphModule) -> bool:
    """Whether the graph is part of training: autograd records a call, or a reentrant checkpoint may rerun it."""
    results = [example(node) for node in all_nodes(module) if node.op != "placeholder"]
    return is_in_a_function() or any(getattr(result, "grad_fn", None) is not None for result in results)


def is_plain(result: Any, graph: fx.Graph) -> bool:
    """Whether it has a fixed size and no subclass, and no vmap, jvp or the like may run round the graph or in it."""
    if type(result) is not private.dynamo().FakeTensor or has_symbolic_sizes([result]) or is_under_a_transform():
        return False
    names = {*map(name_of, graph.nodes)} - {"autocast_increment_nesting"}
    return not any(name.endswith(("_increment_nesting", "enter_dual_level")) for name in names)


def calls_of_attention(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.target is ATTENTION.original]


def route_attention(module: fx.GraphModule, router: str) -> None:
    """Send its calls to the router, which runs them pass by pass as under `accelerate`."""
    for node in calls_of_attention(module):
        node.target, node.args = compiled.call, (router, ATTENTION.name, *node.args)
    module.recompile()


def keep_alphas(module: fx.GraphModule) -> None:
    """Pin a symbolic number that is added with an `alpha`, which PyTorch before 2.14 would drop."""
    for node in module.graph.nodes:
        is_symbolic = "alpha" in node.kwargs and len(node.args) == 2 and isinstance(node.args[1], fx.Node)
        if is_symbolic and isinstance(example(node.args[1]), torch.SymFloat):
            pinned = number(node.args[1])
            node.update_arg(1, node.args[1] if pinned is None else pinned)


def expose_patterns(module: fx.GraphModule) -> None:
    """Replace norms and upsampling by forms that trace to the same ATen operators on every device."""
    restated: dict[Any, Any] = {functional.batch_norm: _restate_batch_norm}
    restated[functional.instance_norm] = _restate_instance_norm
    restated[functional.interpolate] = restate_interpolate
    restate_calls(module, restated)


def restate_calls(module: fx.GraphModule, restated: dict[Any, Any]) -> None:
    for node in module.graph.nodes:
        if (
            node.op == "call_function"
            and node.target in restated
            and (call := restatement(node, restated[node.target]))
        ):
            node.target, node.args, node.kwargs = call[0], call[1:], {}
    module.recompile()


def restatement(node: fx.Node, restate: Any) -> Any:
    """A function and its arguments, to call in the node's place. Something false if it must stay."""
    given = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    given.apply_defaults()
    return "example_value" in node.meta and restate(example(node), **given.arguments)


def example(node: Any) -> Any:
    """The value that Dynamo traced a node with, if any. What is no node is returned as it is."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def number(given: Any) -> float | None:
    """The argument as a float, which Dynamo then guards on. None if it comes from a tensor's data."""
    found = example(given)
    return None if isinstance(found, torch.SymFloat) and found.node.hint is None else float(found)


def _restate_batch_norm(result: torch.Tensor, input: fx.Node, training: Any, eps: Any, **given: Any) -> Any:
    x, terms = example(input), [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
    fits = x.dtype != torch.float64 and always_equal(x.stride(), result.stride())
    if training is False and fits and terms[0] is not None and (eps := number(eps)) is not None:
        return batch_norm, input, *terms, eps
    return None


def batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> torch.Tensor:
    """Batch norm in evaluation mode, written as a shift, a scale and a shift for each channel."""
    shape, scale = (-1, *[1] * (x.ndim - 2)), torch.rsqrt(variance.float() + eps)
    y = (x - mean.float().view(shape)) * (scale if weight is None else scale * weight).view(shape)
    return (y if bias is None else y + bias.view(shape)).to(x.dtype)


def _restate_instance_norm(result: torch.Tensor, input: fx.Node, use_input_stats: Any, eps: Any, **given: Any) -> Any:
    fits = 3 <= result.ndim <= 5 and result.dtype != torch.float64 and result.is_contiguous()
    if use_input_stats is True and fits and given["running_mean"] is None and (eps := number(eps)) is not None:
        return instance_norm, input, int(result.shape[1]), given["weight"], given["bias"], eps
    return None


def instance_norm(x: Any, channels: int, weight: Any, bias: Any, eps: float) -> torch.Tensor:
    weight, bias = (None if term is None else term.float() for term in (weight, bias))
    return torch.group_norm(x.float().contiguous(), channels, weight, bias, eps).to(x.dtype)


def restate_interpolate(result: torch.Tensor, input: fx.Node, mode: Any, scale_factor: Any, **given: Any) -> Any:
    x = example(input)
    if mode not in ("nearest", "nearest-exact") or not x.is_floating_point():
        return None
    factors = [_whole_ratio(new, old) for new, old in zip(result.shape[2:], x.shape[2:])]
    asked = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * len(factors)
    # A factor of 2.2 also doubles a short row, and picks other pixels.
    if all(factors) and all(wanted is None or number(wanted) == own for wanted, own in zip(asked, factors)):
        return upsample, input, factors, result.dtype
    return None


def _whole_ratio(new: Any, old: Any) -> int | None:
    """`new / old` if that is 1, 2 or 4, for which PyTorch's arithmetic in floats is exact. Otherwise None."""
    hints = [example_size(new), example_size(old)]
    if None in hints or not hints[1] or hints[0] / hints[1] not in (1, 2, 4):
        return None
    ratio = int(hints[0] // hints[1])
    return ratio if operator.eq(new, ratio * old) else None  # for sizes that vary, this adds a guard


def upsample(x: torch.Tensor, factors: list[int], dtype: torch.dtype) -> torch.Tensor:
    return (upsampled if is_transformed_or_dual(x) else UPSAMPLE)(x, factors).to(dtype)


def is_transformed_or_dual(x: torch.Tensor) -> bool:
    """Whether a call on the tensor needs a rule for vmap or for forward derivatives, which our operators lack."""
    return is_transformed() or forward_ad.unpack_dual(x, level=0).tangent is not None
