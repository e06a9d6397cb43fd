"""The builders of the norms' backward passes."""

from collections.abc import Mapping, Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ...fusion.epilogue import CORE, Epilogue, Operand
from ...fusion.expression import parts
from ..epilogue import checked_operands, checked_terms
from ..graph import Graph
from ..norm.builders import checked_geometry
from .graph import DY, NormBackward

_FLAGS = ("keep_gradient", "residual", "given_sums", "dx_sum")


def group_norm_backward(
    x: Sequence[int],
    *,
    groups: int,
    affine: bool = True,
    dtype: Any = "float16",
    layout: Any = "nhwc",
    affine_dtype: Any = None,
    gradient: str | None = None,
    operands: Mapping[str, str] | None = None,
    keep_gradient: bool = False,
    residual: bool = False,
    dx_sum: bool = False,
) -> Graph:
    """The gradients of `group_norm`. Its plan maps `dy, x, mean, rstd, weight, bias` to `dx, dweight, dbias`.

    `gradient` is pointwise work that turns `dy` into the gradient of the norm's result `y`, such as "where(y, dy, 0)"
    after a ReLU. The plan takes its `operands` too, and with `keep_gradient` also returns it. With `residual`, it takes
    one more tensor, and adds that to `dx`. With `dx_sum`, it returns the sum of `dx` for each channel last.
    """
    return _build("group_norm_backward", locals())


def batch_norm_backward(
    x: Sequence[int],
    *,
    affine: bool = True,
    dtype: Any = "float16",
    layout: Any = "nhwc",
    affine_dtype: Any = None,
    gradient: str | None = None,
    operands: Mapping[str, str] | None = None,
    keep_gradient: bool = False,
    residual: bool = False,
    given_sums: bool = False,
) -> Graph:
    """The gradients of `batch_norm`. Its arguments and its plan are like those of `group_norm_backward`.

    With `given_sums`, the plan takes `dweight` and `dbias` after the bias, in the place of returning them.
    """
    return _build("batch_norm_backward", locals())


def _build(op: str, given: Mapping[str, Any]) -> Graph:
    geometry = checked_geometry(op, given)
    operands = checked_operands(given["operands"], geometry["dtype"])
    if any(operand.name == DY.name for operand in operands):
        raise ArgumentError(f"operands cannot have {DY.name!r}, which the plan takes anyway")
    source = DY.name if given["gradient"] is None else given["gradient"]
    terms = checked_terms("gradient", source, DY.name, (Operand(CORE, "element"), *operands), most=1)
    if unused := [operand.name for operand in operands if operand.name not in parts(terms[0])]:
        raise ArgumentError(f"operands has {unused[0]!r}, which the gradient does not use")
    geometry |= {name: arguments.flag(name, given.get(name, False)) for name in _FLAGS}
    return NormBackward(**geometry, gradient=Epilogue(terms, (DY, *operands), None))
