"""Turns a call to PyTorch into the graphs that compute it, for the backend, eager mode and recording alike."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..arguments import is_sequence
from ..errors import ArgumentError
from ..ops import BUILDERS, Graph
from .switches import cudnn_switch, is_checkpointed, is_transformed

SYMBOLIC = "torch.compile has made its sizes symbolic, as it does at a second size; pass dynamic=False to keep plans"

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


class Function(NamedTuple):
    """A function of `torch.nn.functional` whose calls can run on plans."""

    name: str
    original: Callable[..., torch.Tensor]
    op: str
    parameters: tuple[str, ...]
    rank: int  # of its tensors, with a batch
    operands: int  # how many of its first parameters are tensors; the last of them may be None


_KINDS = {
    **{f"conv{n}d": ("conv", _CONVOLUTION, n + 2, 3) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": ("conv_transpose", _TRANSPOSED, n + 2, 3) for n in (1, 2, 3)},
    "scaled_dot_product_attention": ("sdpa", _ATTENTION, 4, 4),
}
FUNCTIONS = {name: Function(name, getattr(functional, name), *kind) for name, kind in _KINDS.items()}
ATTENTION = FUNCTIONS["scaled_dot_product_attention"]


class Call(NamedTuple):
    """One call of a function, as graphs."""

    function: Function
    graphs: dict[str, Graph]  # by pass: "forward", and of "dgrad", "wgrad" and "backward" those that are needed
    device: torch.device
    added_dimensions: int  # 1 if the call has no batch dimension, or else 0
    needs_grad: bool


Settings = tuple[tuple[Any, ...], dict[str, Any]]  # the other arguments, by position and by name


def split(function: Function, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], Settings]:
    """Split a call's arguments into the operands, which are the forward graph's inputs, and the rest."""
    count = function.operands
    if len(args) < count:
        kwargs = dict(kwargs)
        args = (*args, *[kwargs.pop(name, None) for name in function.parameters[len(args) : count]])
    return args[: count - (args[count - 1] is None)], (args[count:], kwargs)


def is_plain(tensor: Any, *other_types: type) -> bool:
    """Whether it is a dense tensor, and of no subclass but Parameter or `other_types`."""
    plain_type = type(tensor) in (torch.Tensor, torch.nn.Parameter, *other_types)
    return plain_type and tensor.layout == torch.strided and not tensor.is_nested


def has_symbolic_sizes(operands: Iterable[torch.Tensor]) -> bool:
    return any(type(size) is not int for tensor in operands for size in (*tensor.shape, *tensor.stride()))


def is_nvidia_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.version.cuda)


def require_cudnn(op: str) -> None:
    if not cudnn_switch(op)():
        raise ArgumentError("cuDNN is switched off for it")


def describe(
    function: Function,
    tensors: Any,
    settings: Settings,
    autocast: torch.dtype | None,
    casts: bool = True,
    eager: bool = False,
) -> Call | str:
    """The graphs of a call's passes, or the reason why the call must stay with PyTorch even on a GPU.

    `casts` is False if the tensors stand for some that would have the dtype `autocast` already, as meta tensors do.
    """
    if not eager and has_symbolic_sizes(tensor for tensor in tensors if not tensor.is_nested):
        return SYMBOLIC
    try:
        call = _call(function, tensors, settings, autocast, casts)
        if is_transformed() or (eager and is_checkpointed()):
            return "it runs under a function transform or a checkpoint"
        require_cudnn(function.op)
    except ArgumentError as error:
        return str(error)
    if call.graphs["forward"].arguments.get("dropout"):
        return "dropout must follow PyTorch's own random numbers"
    return call


def _call(function: Function, tensors: Any, settings: Settings, autocast: torch.dtype | None, casts: bool) -> Call:
    required, names = function.operands - 1, function.parameters[function.operands :]
    given = dict(zip(names, settings[0])) | settings[1]
    if len(given) != sum(map(len, settings)) or not given.keys() <= set(names):
        raise ArgumentError("it has unknown arguments")
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise ArgumentError("it has an operand that is not a dense tensor")
    first = tensors[0]
    dtypes = [_dtype(tensor, autocast) for tensor in tensors]
    if any(tensor.device != first.device for tensor in tensors) or len(set(dtypes[:required])) > 1:
        raise ArgumentError("its operands differ in their device or dtype")
    if dtypes[-1] != dtypes[0] and not (function.op == "sdpa" and dtypes[-1] == torch.bool):
        raise ArgumentError(f"its {function.parameters[required]} has another dtype than its {function.parameters[0]}")
    added = function.rank - first.ndim
    if not 0 <= added <= 1:
        raise ArgumentError(f"its {function.parameters[0]} has {first.ndim} dimensions")
    grads = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    if function.op == "sdpa":
        graphs = _attention_passes(tensors, given, dtypes[0], grads, casts)
    else:
        graphs = _convolution_passes(function, tensors, given, dtypes[0], grads)
    return Call(function, graphs, first.device, added, any(grads))


def _dtype(tensor: torch.Tensor, autocast: torch.dtype | None) -> torch.dtype:
    follows_autocast = tensor.is_floating_point() and tensor.dtype != torch.float64
    return autocast if autocast and follows_autocast else tensor.dtype


def _shape(tensor: torch.Tensor, rank: int) -> list[int]:
    return [1] * (rank - tensor.ndim) + list(tensor.shape)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether PyTorch treats the tensor as channels last. If its strides fit both layouts, it does not."""
    if tensor.ndim < 4 or not (least := tensor.stride(1)):
        return False
    for axis in (1, *range(tensor.ndim - 1, 1, -1), 0):
        if tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return True


def convolution(
    w: Sequence[int],
    dtype: torch.dtype,
    layout: str,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    transposed: bool = False,
    output_padding: Any = 0,
    groups: Any = 1,
) -> tuple[str, dict[str, Any]]:
    """A convolution's builder, and its arguments other than `x`. Those from `stride` on are `aten.convolution`'s."""

    def per_dimension(value: Any) -> list[Any]:
        items = list(value) if is_sequence(value) else [value]
        return items * (len(w) - 2) if len(items) == 1 else items

    pairs = padding if isinstance(padding, str) else [(size, size) for size in per_dimension(padding)]
    settings = {"w": tuple(w), "stride": per_dimension(stride), "padding": pairs, "dilation": per_dimension(dilation)}
    settings |= {"groups": groups, "dtype": dtype, "layout": layout}
    if transposed:
        return "conv_transpose", settings | {"output_padding": per_dimension(output_padding)}
    return "conv", settings


def _convolution_passes(
    function: Function, tensors: list[torch.Tensor], given: dict[str, Any], dtype: torch.dtype, grads: list[bool]
) -> dict[str, Graph]:
    x, w, *bias = tensors
    last = _is_channels_last(w) or (x.ndim == w.ndim and _is_channels_last(x))
    transposed = function.op == "conv_transpose"
    op, settings = convolution(w.shape, dtype, "nhwc" if last else "nchw", transposed=transposed, **given)
    forward = BUILDERS[op](_shape(x, function.rank), bias=bool(bias), **settings)
    if bias and bias[0].shape != forward.inputs[2].shape:
        raise ArgumentError("its bias has the wrong shape")
    builders = (
        gradient_builders(op, settings, forward.inputs[0].shape, forward.outputs[0].shape) if any(grads[:2]) else {}
    )
    graphs = {name: BUILDERS[op](**given) for (name, (op, given)), needed in zip(builders.items(), grads) if needed}
    return {"forward": forward} | graphs


def gradient_builders(
    op: str, settings: dict[str, Any], x: Sequence[int], y: Sequence[int]
) -> dict[str, tuple[str, dict[str, Any]]]:
    """The builder and all arguments of each backward pass, given what `convolution` returned, and two shapes."""
    # A transposed convolution's gradients are passes of the convolution that it transposes.
    transposed = op == "conv_transpose"
    given = {name: own for name, own in settings.items() if name != "output_padding"} | {"x": y if transposed else x}
    if transposed and BUILDERS["conv"](**given).outputs[0].shape != tuple(x):
        raise ArgumentError("its gradients need an output_padding below the stride")
    return {"dgrad": ("conv" if transposed else "conv_dgrad", given), "wgrad": ("conv_wgrad", given)}


def _attention_strides(tensor: torch.Tensor, compacted: bool) -> list[int]:
    """The tensor's strides in four dimensions. If `compacted`, those after a cast, which closes any gaps."""
    strides, step = list(tensor.stride()), 1
    for axis in sorted(range(tensor.ndim), key=tensor.stride) if compacted else ():
        strides[axis], step = step, step * tensor.shape[axis]
    return [0] * (4 - tensor.ndim) + strides


def _attention_passes(
    tensors: list[torch.Tensor], given: dict[str, Any], dtype: torch.dtype, grads: list[bool], casts: bool
) -> dict[str, Graph]:
    settings = {"dtype": dtype, "scale": given.get("scale"), "dropout": given.get("dropout_p", 0.0)}
    for name, tensor in zip("qkv", tensors):
        if tensor.ndim != tensors[0].ndim:
            raise ArgumentError("its operands differ in their number of dimensions")
        strides = _attention_strides(tensor, casts and tensor.dtype != dtype)
        settings |= {name: _shape(tensor, 4), f"{name}_strides": strides}
        if min(settings[name][1:3]) > 1:  # otherwise both layouts are the same memory
            settings.setdefault("layout", "bshd" if strides[1] < strides[2] else "bhsd")
    if len({settings[name][1] for name in "qkv"}) > 1 and not given.get("enable_gqa"):
        raise ArgumentError("its query, key and value differ in their heads, without enable_gqa")
    if given.get("is_causal"):
        settings["causal"] = "top_left"
    for mask in tensors[3:]:
        if given.get("is_causal") or not 2 <= mask.ndim <= tensors[0].ndim:
            raise ArgumentError("its attn_mask comes with is_causal, or has the wrong number of dimensions")
        shape, full = _shape(mask, 4), settings["q"][:3]
        repeated = [
            stride == 0 and size == own for stride, size, own in zip(_attention_strides(mask, False), shape, full)
        ]
        once = [1 if repeats else size for repeats, size in zip(repeated, shape)]
        settings["mask" if mask.dtype == torch.bool else "bias"] = [*once, shape[3]]
    if not any(grads):
        return {"forward": BUILDERS["sdpa"](**settings)}
    backward = BUILDERS["sdpa_backward"](bias_grad=any(grads[3:]), **settings)
    return {"forward": BUILDERS["sdpa"](stats=True, **settings), "backward": backward}
