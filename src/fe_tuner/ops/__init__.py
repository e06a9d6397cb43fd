"""What to compute: each operation's builder, shape rules, lowering and reference."""

from collections.abc import Callable
from typing import Any

from .attention.builders import sdpa, sdpa_backward
from .conv import builders as conv_builders
from .graph import Computation, Graph, call_text
from .layer_norm import builders as row_builders
from .matmul.builders import matmul
from .norm.builders import batch_norm, group_norm
from .norm_backward.builders import batch_norm_backward, group_norm_backward

_CONVOLUTIONS = (conv_builders.conv, conv_builders.conv_dgrad, conv_builders.conv_wgrad, conv_builders.conv_transpose)
_NORMS = (group_norm, group_norm_backward, batch_norm, batch_norm_backward)
_ROW_NORMS = (row_builders.layer_norm, row_builders.layer_norm_backward)
_ALL: tuple[Callable[..., Graph], ...] = (*_CONVOLUTIONS, matmul, sdpa, sdpa_backward, *_NORMS, *_ROW_NORMS)
BUILDERS = {builder.__name__: builder for builder in _ALL}

__all__ = ["BUILDERS", "Computation", "Graph", "describe", "rebuild"]


def rebuild(problem: dict[str, Any]) -> Graph | None:
    """The graph of a stored problem, or None for a user's own pygraph, which only its owner can make."""
    builder = BUILDERS.get(problem["op"])
    return builder(**problem["arguments"]) if builder else None


def describe(problem: dict[str, Any]) -> str:
    if "arguments" in problem:
        return call_text(problem["op"], problem["arguments"])
    return f"pygraph({', '.join(node['type'].lower() for node in problem['nodes'])})"
