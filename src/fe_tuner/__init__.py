"""Finds the fastest correct cuDNN plan for a convolution or attention once, and keeps it on disk."""

from typing import TYPE_CHECKING, Any

from .errors import ArgumentError, CacheError, CacheMiss, Error, NoPlanError, SetupError
from .ops.attention.builders import sdpa, sdpa_backward
from .ops.conv.builders import conv, conv_dgrad, conv_transpose, conv_wgrad
from .ops.graph import Graph

if TYPE_CHECKING:
    from .api import load, preload, tune
    from .plan import Plan
    from .serving import Plans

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
    "conv",
    "conv_dgrad",
    "conv_transpose",
    "conv_wgrad",
    "load",
    "preload",
    "sdpa",
    "sdpa_backward",
    "tune",
]


def __getattr__(name: str) -> Any:
    """What works with plans is imported on first use, to keep `import fe_tuner` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'fe_tuner' has no attribute {name!r}")
    from . import api

    return globals().setdefault(name, getattr(api, name))


def __dir__() -> list[str]:
    return __all__
