"""The matrix product's builder and its shape rules."""

from collections.abc import Sequence
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ..epilogue import DEFAULT_SLOPE, checked_epilogue
from ..graph import Graph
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
) -> Graph:
    """`a @ b` for a ([B,] M, K) and b ([B,] K, N), with an epilogue like `conv`'s. Its plan maps `a, b` to `c`.

    With `layout="nt"`, b is a transposed view, such as `linear.weight.T`.
    """
    a = arguments.shape("a", a, (2, 3), "(M, K) or (B, M, K)")
    b = arguments.shape("b", b, (2, len(a)), "(K, N), or (B, K, N) if a has a batch")
    if b[-2] != a[-1]:
        raise ArgumentError(
            f"b must have as many rows as a has columns ({a[-1]}), not {b[-2]}: b is (K, N) in every layout"
        )
    if len(b) == 3 and b[0] != a[0]:
        raise ArgumentError(f"b[0], the batch, must equal that of a ({a[0]}), not {b[0]}; leave it out to share one b")
    dtype = dtype_name(dtype)
    epilogue = checked_epilogue(
        dtype,
        bias=bias,
        residual=residual,
        activation=activation,
        negative_slope=negative_slope,
        residual_last=residual_last,
        channel_scale=channel_scale,
        bias_dtype=bias_dtype,
        out_dtype=out_dtype,
    )
    graph = Matmul(a, b, dtype, arguments.choice("layout", layout, LAYOUTS), epilogue)
    arguments.integer("the rows of a, over the whole batch,", graph.product_sizes[0], 1)
    _ = graph.inputs  # refuses tensors that are too large
    return graph
