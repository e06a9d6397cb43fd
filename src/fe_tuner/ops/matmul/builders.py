"""The matrix product's builder and its shape rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ...fusion.syntax import DEFAULT_SLOPE
from ..epilogue import checked_epilogue, checked_out_dtype
from ..graph import Graph
from ..summed.builders import checked_sums, with_its_sums
from ..tensor import dtype_name
from .graph import Matmul

LAYOUTS = {"nn": "nn", "nt": "nt", "linear": "nt"}


def matmul(
    a: Sequence[int],
    b: Sequence[int],
    *,
    dtype: Any = "float16",
    layout: Any = "nn",
    bias: bool = False,
    residual: bool = False,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    out_dtype: Any = None,
    residual_last: bool = False,
    channel_scale: bool = False,
    bias_dtype: Any = None,
    epilogue: str | None = None,
    operands: Mapping[str, str] | None = None,
    sums: str | None = None,
) -> Graph:
    """`a @ b` for a ([B,] M, K) and b ([B,] K, N). Its plan maps `a, b` to `c`.

    The epilogue and the sums are like `conv`'s. With `layout="nt"`, b is a transposed view, such as `linear.weight.T`.
    """
    a = arguments.shape("a", a, (2, 3), "(M, K) or (B, M, K)")
    b = arguments.shape("b", b, (2, len(a)), "(K, N), or (B, K, N) if a has a batch")
    if b[-2] != a[-1]:
        raise ArgumentError(
            f"b must have as many rows as a has columns ({a[-1]}), not {b[-2]}: b is (K, N) in every layout"
        )
    if len(b) == 3 and b[0] != a[0]:
        raise ArgumentError(f"b[0], the batch, must equal that of a ({a[0]}), not {b[0]}; leave it out to share one b")
    given = dict(locals())
    terms, checked = (None, checked_epilogue(given)) if sums is None else checked_sums(given)
    dtype, layout = dtype_name(dtype), arguments.choice("layout", layout, LAYOUTS)
    if checked.count("sample"):
        raise ArgumentError("operands cannot vary by sample in a matmul; its channels are the columns of b")
    graph = Matmul(a, b, dtype, layout, checked, out_dtype=checked_out_dtype(dtype, out_dtype))
    arguments.integer("the rows of a, over the whole batch,", graph.product_sizes[0], 1)
    _ = graph.inputs  # refuses tensors that are too large
    return with_its_sums(graph, terms, given) if terms else graph
