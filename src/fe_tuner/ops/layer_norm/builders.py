"""The builders of a layer norm's two passes, and their shape rules."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ...fusion.syntax import DEFAULT_SLOPE
from ..epilogue import checked_epilogue
from ..graph import Graph
from ..norm.builders import checked_dtypes
from ..norm.graph import DEFAULT_EPS, checked_eps
from ..tensor import packed
from .graph import MOST_CHANNELS, LayerNorm, LayerNormBackward


def layer_norm(
    x: Sequence[int],
    *,
    rms: bool = False,
    eps: float = DEFAULT_EPS,
    affine: bool = True,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    dtype: Any = "float16",
    affine_dtype: Any = None,
    epilogue: str | None = None,
    operands: Mapping[str, str] | None = None,
) -> Graph:
    """A layer norm over the last dimension of x (N, ..., C). Its plan maps `x, weight, bias` to `y`.

    With `rms`, it is an RMS norm, which has no bias. The other arguments are `group_norm`'s.
    """
    given = dict(locals())
    return LayerNorm(**_checked_rows("layer_norm", given), epilogue=checked_epilogue(given))


def layer_norm_backward(
    x: Sequence[int],
    *,
    rms: bool = False,
    eps: float = DEFAULT_EPS,
    affine: bool = True,
    dtype: Any = "float16",
    affine_dtype: Any = None,
    dx_sum: bool = False,
) -> Graph:
    """The gradients of `layer_norm`. Its plan maps `dy, x, weight` to `dx, dweight, dbias`.

    With `dx_sum`, it also returns the sum of dx for each channel, which is the gradient of a bias before the norm.
    """
    return LayerNormBackward(**_checked_rows("layer_norm_backward", locals()), dx_sum=arguments.flag("dx_sum", dx_sum))


def _checked_rows(op: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Rows`, from all of a builder's arguments."""
    x = arguments.shape("x", given["x"], (2, 3, 4, 5), "(N, ..., C) with 2 to 5 dimensions")
    if x[-1] > MOST_CHANNELS:
        raise ArgumentError(f"x has {x[-1]} channels in its last dimension, which is over the limit of {MOST_CHANNELS}")
    arguments.integer("the rows of x", math.prod(x[:-1]), 1)
    fields = checked_dtypes(op, given)
    packed("x", x, fields["dtype"])  # which refuses too many elements
    return fields | {"x": x, "rms": arguments.flag("rms", given["rms"]), "eps": checked_eps(given["eps"])}
