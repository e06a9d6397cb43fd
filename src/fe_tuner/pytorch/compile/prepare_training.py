"""Changes to Dynamo's graph in training, from which autograd then derives the backward pass."""

from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ..aten import FUNCTIONS, convolution, split
from ..tensors import in_order, order_of
from .fusing.upsampling import spread, transposed_padding
from .nodes import is_beside
from .norm_operators import Normalization
from .prepare import (
    CONVOLUTIONS,
    example,
    is_a_checkpoint,
    is_plain,
    number,
    restate_calls,
    restate_interpolate,
    restatement,
)


def expose_norms(module: fx.GraphModule) -> None:
    """Replace the norms that take their input's statistics by `trained_norm`."""
    restated: dict[Any, Any] = {functional.group_norm: _group_norm_call, functional.instance_norm: _instance_norm_call}
    for node in module.graph.nodes:
        # A checkpoint runs twice, so a batch norm there stays PyTorch's, which updates its buffers only once.
        if is_a_checkpoint(node):
            restate_calls(getattr(module, node.args[0].target), restated)
    restate_calls(module, restated | {functional.batch_norm: _batch_norm_call})


def _group_norm_call(result: torch.Tensor, input: fx.Node, num_groups: Any, **given: Any) -> Any:
    return isinstance(num_groups, int) and _norm_call(result, input, num_groups, given)


def _instance_norm_call(result: torch.Tensor, input: fx.Node, use_input_stats: Any, **given: Any) -> Any:
    fits = use_input_stats is True and given["running_mean"] is None and given["running_var"] is None
    return fits and _norm_call(result, input, result.shape[1], given)


def _batch_norm_call(result: torch.Tensor, input: fx.Node, training: Any, momentum: Any, **given: Any) -> Any:
    buffers = given["running_mean"], given["running_var"]
    if training is not True or buffers.count(None) == 1 or (momentum := number(momentum)) is None:
        return None
    return (call := _norm_call(result, input, 0, given)) and (*call, *buffers, momentum)


def _norm_call(result: torch.Tensor, x: fx.Node, groups: int, given: dict[str, Any]) -> Any:
    if not (is_plain(result, x.graph) and 3 <= result.ndim <= 5 and result.numel() and result.itemsize in (2, 4)):
        return None
    weight, bias, eps, order = given["weight"], given["bias"], number(given["eps"]), order_of(result.stride())
    if not result.permute(order).is_contiguous() or (weight is None) != (bias is None) or eps is None:
        return None
    return trained_norm, x, weight, bias, groups, eps, order, result.dtype


def trained_norm(x: Any, weight: Any, bias: Any, groups: int, eps: float, order: Any, dtype: Any, *running: Any) -> Any:
    """A batch norm has no `groups`. `running` are then its buffers, or None twice, and the momentum."""
    y, mean, rstd = Normalization.apply(x, weight, bias, groups, eps, order)
    if running and running[0] is not None:
        size = x.numel() // x.shape[1]
        variance = (1 / (rstd * rstd) - eps).clamp_min(0) * (size / max(1, size - 1))
        for buffer, new in zip(running, (mean, variance)):
            buffer.copy_(buffer * (1 - running[2]) + new * running[2])
    return y.to(dtype)


def merge_upsampling(module: fx.GraphModule) -> None:
    """Make one transposed convolution of nearest upsampling and the convolution just after it."""
    for up in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        node = up.next
        if (
            [*up.users] == [node]
            and node.target in CONVOLUTIONS
            and is_beside(up, node)
            and (call := _merged(up, node))
        ):
            node.target, node.args, node.kwargs = upsampled_convolution, call, {}
            module.graph.erase_node(up)
    module.recompile()


def _merged(up: fx.Node, node: fx.Node) -> tuple[Any, ...] | None:
    function, result = CONVOLUTIONS[node.target], example(node)
    (x, weight, *bias), (others, named) = split(function, node.args, node.kwargs)
    given = dict(zip(function.parameters[function.operands :], others)) | named
    if x is not up or {*node.all_input_nodes} != {x, weight, *bias} or isinstance(given.get("padding"), str):
        return None
    # float16's range is too narrow for the sums of some weights.
    if not is_plain(result, node.graph) or result.ndim != function.rank or result.dtype == torch.float16:
        return None
    padding = transposed_padding(convolution(example(weight).shape, result.dtype, "", **given)[1])
    if not (padding and (call := restatement(up, restate_interpolate)) and max(call[2]) > 1):
        return None
    return call[2], [before for before, _ in padding], order_of(result.stride()), call[1], weight, *bias


def upsampled_convolution(factors: Any, padding: Any, order: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    """The result's dimensions have this `order` in memory."""
    filter = in_order(
        spread(factors, weight.to(torch.promote_types(weight.dtype, torch.float32))).to(weight.dtype), order
    )
    return in_order(FUNCTIONS[f"conv_transpose{len(factors)}d"].original(x, filter, bias, factors, padding), order)
