"""Finds the fastest correct cuDNN plan for a convolution or attention once, and keeps it on disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import ArgumentError, CacheError, CacheMiss, Error, NoPlanError, SetupError

if TYPE_CHECKING:
    from .api import load, preload, tune
    from .ops.attention.builders import sdpa, sdpa_backward
    from .ops.conv.builders import conv, conv_dgrad, conv_transpose, conv_wgrad
    from .ops.graph import Graph
    from .ops.layer_norm.builders import layer_norm, layer_norm_backward
    from .ops.matmul.builders import matmul
    from .ops.norm.builders import batch_norm, group_norm
    from .ops.norm_backward.builders import batch_norm_backward, group_norm_backward
    from .plans.plan import Plan
    from .plans.preloaded import Plans

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CacheError",
    "CacheMiss",
    "Error",
    "Graph",
    "NoPlanError",
    "Plan",
    "Plans",
    "SetupError",
    "batch_norm",
    "batch_norm_backward",
    "conv",
    "conv_dgrad",
    "conv_transpose",
    "conv_wgrad",
    "group_norm",
    "group_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "load",
    "matmul",
    "preload",
    "sdpa",
    "sdpa_backward",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, which keeps `import fe_tuner` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'fe_tuner' has no attribute {name!r}")
    from .ops import BUILDERS, Graph

    value = {**BUILDERS, "Graph": Graph}.get(name) or getattr(import_module(".api", __name__), name)
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return __all__
