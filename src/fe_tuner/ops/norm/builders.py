"""The group norm's builder and its shape rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ...fusion.syntax import DEFAULT_SLOPE
from ..conv.builders import LAYOUTS
from ..epilogue import checked_epilogue, wider_dtype
from ..graph import Graph
from ..tensor import dtype_name, is_fp8
from .graph import DEFAULT_EPS, MOST_LANES, GroupNorm

_SMALLEST_EPS = 2.0**-126


def group_norm(
    x: Sequence[int],
    *,
    groups: int,
    eps: float = DEFAULT_EPS,
    affine: bool = True,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    dtype: Any = "float16",
    layout: Any = "nchw",
    affine_dtype: Any = None,
    epilogue: str | None = None,
    operands: Mapping[str, str] | None = None,
) -> Graph:
    """`activation(group_norm(x) * weight + bias)` for x (N, C, *spatial). Its plan maps `x, weight, bias` to `y`.

    With `affine=False` the plan takes only x. Instance norm is `groups=C`. An `epilogue` is like `conv`'s, and its `y`
    has had the weight and the bias.
    """
    x = arguments.shape("x", x, (3, 4, 5), "(N, C, *spatial) with 1 to 3 spatial dimensions")
    groups, eps, dtype = arguments.integer("groups", groups, 1), arguments.number("eps", eps), dtype_name(dtype)
    if x[1] % groups:
        raise ArgumentError(f"groups ({groups}) must divide the channels of x ({x[1]})")
    if not _SMALLEST_EPS <= eps <= 1:
        raise ArgumentError(f"eps must be above 0 and at most 1, not {eps!r}")
    if is_fp8(dtype):
        raise ArgumentError("dtype cannot be FP8 for group_norm")
    checked = checked_epilogue(locals())
    layout = arguments.choice("layout", layout, LAYOUTS)
    if not arguments.flag("affine", affine) and affine_dtype is not None:
        raise ArgumentError("affine_dtype needs affine=True")
    affine_dtype = wider_dtype("affine_dtype", affine_dtype, dtype)
    graph = GroupNorm(x, groups, eps, bool(affine), checked, dtype, layout, affine_dtype)
    if layout == "nhwc" and graph.group_channels > MOST_LANES * graph.widest_vector(graph.group_channels):
        raise ArgumentError(f"a group of {graph.group_channels} channels is too wide for layout='nhwc'; use 'nchw'")
    arguments.integer("the elements of one sample of x", graph.result.span // x[0], 1)
    return graph
