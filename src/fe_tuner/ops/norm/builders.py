"""The builders of the norms' forward passes, and the shape rules of both passes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ...fusion.syntax import DEFAULT_SLOPE
from ..conv.builders import LAYOUTS
from ..epilogue import checked_epilogue, wider_dtype
from ..graph import Graph
from ..tensor import dtype_name, is_fp8, packed
from .graph import DEFAULT_EPS, MOST_LANES, Norm, checked_eps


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
    stats: bool = False,
) -> Graph:
    """`activation(group_norm(x) * weight + bias)` for x (N, C, *spatial). Its plan maps `x, weight, bias` to `y`.

    With `affine=False` the plan takes only x. Instance norm is `groups=C`. An `epilogue` is like `conv`'s, and its `y`
    has had the weight and the bias. With `stats`, the plan also returns `mean` and `rstd`, for the backward pass.
    """
    return _build("group_norm", locals())


def batch_norm(
    x: Sequence[int],
    *,
    eps: float = DEFAULT_EPS,
    affine: bool = True,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    dtype: Any = "float16",
    layout: Any = "nhwc",
    affine_dtype: Any = None,
    epilogue: str | None = None,
    operands: Mapping[str, str] | None = None,
    given_stats: bool = False,
) -> Graph:
    """A batch norm as in training, by the batch's own statistics. Its plan maps `x, weight, bias` to `y, mean, rstd`.

    The arguments are `group_norm`'s. It is channels last, and updates no running statistics. With `given_stats`,
    its plan maps `x, mean, rstd, weight, bias` to `y`.
    """
    if arguments.flag("given_stats", given_stats) and checked_eps(eps) != DEFAULT_EPS:
        raise ArgumentError("eps cannot be given with given_stats, since rstd has it already")
    return _build("batch_norm", locals() | {"stats": not given_stats})


def _build(op: str, given: Mapping[str, Any]) -> Graph:
    geometry, eps = checked_geometry(op, given), checked_eps(given["eps"])
    geometry |= {name: arguments.flag(name, given.get(name, False)) for name in ("stats", "given_stats")}
    graph = Norm(**geometry, eps=eps, epilogue=checked_epilogue(given))
    if graph.layout == "nhwc" and graph.group_channels > MOST_LANES * graph.widest_vector(graph.group_channels):
        raise ArgumentError(f"a group of {graph.group_channels} channels is too wide for layout='nhwc'; use 'nchw'")
    if not graph.groups and graph.epilogue.count("sample"):
        raise ArgumentError("operands cannot vary by sample in the epilogue of batch_norm")
    return graph


def checked_geometry(op: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Grouped`, from all of a builder's arguments."""
    x = arguments.shape("x", given["x"], (3, 4, 5), "(N, C, *spatial) with 1 to 3 spatial dimensions")
    groups = arguments.integer("groups", given["groups"], 1) if "groups" in given else None
    if groups and x[1] % groups:
        raise ArgumentError(f"groups ({groups}) must divide the channels of x ({x[1]})")
    fields, layout = checked_dtypes(op, given), arguments.choice("layout", given["layout"], LAYOUTS)
    if layout != "nhwc" and op != "group_norm":
        raise ArgumentError(f"layout must be 'nhwc' for {op}")
    arguments.integer(f"the elements of {'one sample of ' * bool(groups)}x", math.prod(x[bool(groups) :]), 1)
    packed("x", x, fields["dtype"])  # which refuses too many elements
    return fields | {"x": x, "groups": groups, "layout": layout}


def checked_dtypes(op: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A norm's `dtype`, `affine` and `affine_dtype`."""
    if is_fp8(dtype := dtype_name(given["dtype"])):
        raise ArgumentError(f"dtype cannot be FP8 for {op}")
    if not (affine := arguments.flag("affine", given["affine"])) and given["affine_dtype"] is not None:
        raise ArgumentError("affine_dtype needs affine=True")
    return {"dtype": dtype, "affine": affine, "affine_dtype": wider_dtype("affine_dtype", given["affine_dtype"], dtype)}
