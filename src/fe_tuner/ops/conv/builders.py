"""The convolution builders and their shape rules. Geometry means what it means in PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ...fusion.epilogue import Epilogue
from ...fusion.syntax import DEFAULT_SLOPE
from ..epilogue import checked_out_dtype
from ..framed.builders import checked_expressions, in_its_frame
from ..graph import Graph
from ..norm.graph import DEFAULT_EPS
from ..summed.builders import asks_for_sums, checked_sums, with_its_sums
from ..tensor import dtype_name, is_fp8
from .graph import Convolution

Shape = Sequence[int]
PerDimension = int | Sequence[int]
Padding = int | str | Sequence[int | str | Sequence[int]]

LAYOUTS = {
    **dict.fromkeys(("nchw", "ncw", "ncl", "ncdhw", "channels_first", "contiguous", "contiguous_format"), "nchw"),
    **dict.fromkeys(("nhwc", "nwc", "nlc", "ndhwc", "channels_last", "channels_last_3d"), "nhwc"),
}


def conv(
    x: Shape,
    w: Shape,
    *,
    stride: PerDimension = 1,
    padding: Padding = 0,
    dilation: PerDimension = 1,
    groups: int = 1,
    dtype: Any = "float16",
    layout: Any = "nchw",
    bias: bool = False,
    residual: bool = False,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    out_dtype: Any = None,
    residual_last: bool = False,
    channel_scale: bool = False,
    sample_bias: bool = False,
    bias_dtype: Any = None,
    epilogue: str | None = None,
    operands: Mapping[str, str] | None = None,
    prologue: str | None = None,
    x_strides: Shape | None = None,
    y_strides: Shape | None = None,
    other_strides: Mapping[str, Shape] | None = None,
    sums: str | None = None,
    stats: bool = False,
    eps: float = DEFAULT_EPS,
) -> Graph:
    """A convolution of x (N, C, *spatial) with w (K, C/groups, *filter). Its plan maps `x, w` to `y`.

    `epilogue` is pointwise work on `y`, such as "relu(y + b)". `operands` says how each of its other names varies:
    "scalar", "channel", "sample" or "element". The plan takes those too.

    The flags are short for `activation(y * channel_scale + bias + sample_bias + residual)`. With `residual_last`, the
    residual is added after the activation.

    `prologue` is pointwise work on `x` before it is padded, such as "silu(x * s + t)". It shares `operands`.
    `x_strides` and `y_strides` make those tensors slices of larger buffers. `other_strides` does so, by name, for
    operands by element and for further outputs.

    `sums` are one or two terms of the first output `y` and the operands, such as "y, y * t". The plan also returns
    each one's sum for each channel. With `stats`, it returns a batch norm's `mean` and `rstd` of that output.
    """
    return _build("conv", locals())


def conv_dgrad(
    x: Shape,
    w: Shape,
    *,
    stride: PerDimension = 1,
    padding: Padding = 0,
    dilation: PerDimension = 1,
    groups: int = 1,
    dtype: Any = "float16",
    layout: Any = "nchw",
) -> Graph:
    """The gradient of `conv` with respect to x, described by the forward arguments. Maps `dy, w` to `dx`."""
    return _build("conv_dgrad", locals())


def conv_wgrad(
    x: Shape,
    w: Shape,
    *,
    stride: PerDimension = 1,
    padding: Padding = 0,
    dilation: PerDimension = 1,
    groups: int = 1,
    dtype: Any = "float16",
    layout: Any = "nchw",
) -> Graph:
    """The gradient of `conv` with respect to w, described by the forward arguments. Maps `x, dy` to `dw`."""
    return _build("conv_wgrad", locals())


def conv_transpose(
    x: Shape,
    w: Shape,
    *,
    stride: PerDimension = 1,
    padding: Padding = 0,
    output_padding: PerDimension = 0,
    dilation: PerDimension = 1,
    groups: int = 1,
    dtype: Any = "float16",
    layout: Any = "nchw",
    bias: bool = False,
    residual: bool = False,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    residual_last: bool = False,
    channel_scale: bool = False,
    sample_bias: bool = False,
    bias_dtype: Any = None,
    epilogue: str | None = None,
    operands: Mapping[str, str] | None = None,
    prologue: str | None = None,
    x_strides: Shape | None = None,
    y_strides: Shape | None = None,
    other_strides: Mapping[str, Shape] | None = None,
    sums: str | None = None,
    stats: bool = False,
    eps: float = DEFAULT_EPS,
) -> Graph:
    """A transposed convolution of x (N, C, *spatial) with w (C, K/groups, *filter). Its plan is like `conv`'s."""
    return _build("conv_transpose", locals())


def _build(op: str, given: Mapping[str, Any]) -> Graph:
    """`given` has all of the builder's arguments."""
    x, w, stride, padding, dilation, groups = map(given.get, ("x", "w", "stride", "padding", "dilation", "groups"))
    has_sums = asks_for_sums(given)
    checked = checked_sums if has_sums else checked_expressions
    beside, epilogue = checked(given) if "epilogue" in given else (Epilogue(), Epilogue())  # the sums, or the prologue
    transposed = op == "conv_transpose"
    x = arguments.shape("x", x, (3, 4, 5), "(N, C, *spatial) with 1 to 3 spatial dimensions")
    form = "(C, K/groups, *filter)" if transposed else "(K, C/groups, *filter)"
    w = arguments.shape("w", w, (len(x),), f"{form} with {len(x)} dimensions, like x")
    rank = len(x) - 2
    stride = _integers("stride", stride, rank, 1)
    dilation = _integers("dilation", dilation, rank, 1)
    output_padding = _integers("output_padding", given.get("output_padding", 0), rank, 0)
    groups = arguments.integer("groups", groups, 1)
    extents = [(size - 1) * gap + 1 for size, gap in zip(w[2:], dilation)]
    padding = _padding(padding, extents, stride, transposed)
    _check_channels(x, w, groups, transposed)

    if transposed:
        sizes = _transposed_sizes(x[2:], extents, stride, padding, dilation, output_padding)
        image, response = (x[0], w[1] * groups, *sizes), x
    else:
        image, response = x, (x[0], w[0], *_response_sizes(x[2:], extents, stride, padding))
    dtype, layout = dtype_name(given["dtype"]), arguments.choice("layout", given["layout"], LAYOUTS)
    if is_fp8(dtype) and op != "conv":
        raise ArgumentError(f"dtype cannot be FP8 for {op}: cuDNN has FP8 for the forward convolution only")
    if is_fp8(dtype) and (layout != "nhwc" or (groups > 1 and w[1] == 1)):
        raise ArgumentError("dtype can be FP8 only with layout='nhwc', and not for a depthwise convolution")
    geometry, out_dtype = (stride, padding, dilation, groups), checked_out_dtype(dtype, given.get("out_dtype"))
    graph = Convolution(op, image, w, response, *geometry, dtype, layout, output_padding, epilogue, out_dtype)
    for tensor in graph.tensors:
        arguments.integer(f"the largest dimension of {tensor.name}", max(tensor.shape), 1)
    return (with_its_sums if has_sums else in_its_frame)(graph, beside, given)


def _per_dimension(name: str, value: Any, rank: int) -> list[Any]:
    if not arguments.is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ArgumentError(f"{name} must be one integer or one item per spatial dimension ({rank}), not {value!r}")
    return list(value)


def _integers(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    return tuple(arguments.integer(name, item, least) for item in _per_dimension(name, value, rank))


def _padding(value: Any, extents: list[int], stride: Shape, transposed: bool) -> tuple[tuple[int, int], ...]:
    if isinstance(value, str) and _padding_word(value) == "causal" and len(extents) > 1:
        raise ArgumentError("padding 'causal' must say which dimension is time, as in ['causal', 1, 1]")
    pairs = []
    for item, extent, step in zip(_per_dimension("padding", value, len(extents)), extents, stride):
        if isinstance(item, str):
            word = _padding_word(item)
            if word == "same" and (transposed or step > 1):
                raise ArgumentError("padding 'same' needs a stride of 1 and a convolution that is not transposed")
            # A transposed convolution's padding trims its output, so there it takes off what lies in the future.
            causal = (0, max(0, extent - step)) if transposed else (extent - 1, 0)
            item = {"valid": (0, 0), "same": ((extent - 1) // 2, extent // 2), "causal": causal}[word]
        pair = item if arguments.is_sequence(item) else (item, item)
        if len(pair) != 2:
            raise ArgumentError(f"an item of padding must be an integer or a (before, after) pair, not {item!r}")
        pairs.append((arguments.integer("padding", pair[0], 0), arguments.integer("padding", pair[1], 0)))
    return tuple(pairs)


def _padding_word(word: str) -> str:
    return arguments.choice("padding, as a word,", word, {name: name for name in ("same", "valid", "causal")})


def _check_channels(x: Shape, w: Shape, groups: int, transposed: bool) -> None:
    if x[1] % groups:
        raise ArgumentError(f"groups ({groups}) must divide the channels of x ({x[1]})")
    if transposed and w[0] != x[1]:
        raise ArgumentError(f"w[0] must equal the channels of x ({x[1]}), not {w[0]}: w is (C, K/groups, *filter)")
    if not transposed and w[1] * groups != x[1]:
        raise ArgumentError(
            f"w[1] must equal the channels of x divided by groups ({x[1]}/{groups} = {x[1] // groups}), not {w[1]}: "
            "shapes are (N, C, *spatial) and (K, C/groups, *filter) in every layout"
        )
    if w[0] % groups:
        raise ArgumentError(f"groups ({groups}) must divide w[0] ({w[0]})")


def _response_sizes(sizes: Shape, extents: Shape, stride: Shape, padding: Sequence[Shape]) -> list[int]:
    for axis, (size, extent, pair) in enumerate(zip(sizes, extents, padding), 2):
        if extent > size + sum(pair):
            raise ArgumentError(
                f"w[{axis}] spans {extent} with its dilation, which exceeds x[{axis}] with its padding "
                f"({size + sum(pair)})"
            )
    return [
        (size + sum(pair) - extent) // step + 1 for size, extent, step, pair in zip(sizes, extents, stride, padding)
    ]


def _transposed_sizes(
    sizes: Shape, extents: Shape, stride: Shape, padding: Sequence[Shape], dilation: Shape, output_padding: Shape
) -> list[int]:
    if any(extra >= max(step, gap) for extra, step, gap in zip(output_padding, stride, dilation)):
        raise ArgumentError(f"output_padding {output_padding} must be smaller than either the stride or the dilation")
    result = [
        (size - 1) * step + extent - sum(pair) + extra
        for size, extent, step, pair, extra in zip(sizes, extents, stride, padding, output_padding)
    ]
    if min(result) < 1:
        raise ArgumentError(f"padding is so large that the output's spatial size would be {tuple(result)}")
    return result
