"""Lets AOTAutograd's cache serve a graph, for as long as the session would decide as it did for the stored code."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ...ops.graph import digest
from ...search.options import tf32_is_overridden
from ...workers import ahead
from .. import private
from ..eager import compiled
from ..switches import autocast_dtype, cudnn_switch, is_transformed, numerics
from . import prepare
from .attention import attend
from .code import loaded_decisions
from .nodes import annotations
from .rms_norm import rms_norm
from .session import Session
from .weights import Kind

_OUR_CALLS = (compiled.call, attend, prepare.batch_norm, prepare.instance_norm, prepare.upsample, rms_norm)
_MOST_SETS = 4  # of decisions, for one graph. Each that no longer holds is loaded in vain


@functools.cache
def source_digest() -> str:
    """A digest of this package's Python files, any of which may shape compiled code."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def circumstances(module: fx.GraphModule, session: Session, weights: list[Kind | None]) -> str:
    """A digest of what a rewrite depends on, but for the session's decisions and what AOTAutograd's key has."""
    own = type(session).__qualname__, session.router.name, session.constant_weights, session.chooser.records_misses
    switches = numerics(), cudnn_switch("sdpa")(), tf32_is_overridden(), is_transformed()
    dtypes = autocast_dtype("cuda"), autocast_dtype("cpu"), torch.get_default_dtype()
    return digest(repr((source_digest(), own, switches, dtypes, weights, [*map(annotations, module.graph.nodes)])))


def through_the_cache(compile_with: Callable[[dict[str, Any]], Any], session: Session, key: str) -> Any:
    """Call `compile_with` with the settings for Inductor that put `key` into AOTAutograd's.

    Decisions are known only after tracing, so they cannot be a part of that key. Each set of them that a graph has met
    has a number instead, and the first whose decisions still hold is used.
    """
    inductor = private.compiler()
    for number in range(_MOST_SETS):
        names = {f"{call.__module__}.{call.__name__}": f"{key}-{number}" for call in _OUR_CALLS}
        try:
            with loaded_decisions() as decisions, inductor.autograd_config.patch(bundled_autograd_cache=True):
                marked = inductor.config.unsafe_marked_cacheable_functions | names
                result = compile_with({"unsafe_marked_cacheable_functions": marked})
            if all(decision.holds(session) for decision in decisions):
                return result
        finally:
            ahead.abandon()
    return past_the_cache(compile_with)


def past_the_cache(compile_with: Callable[[dict[str, Any]], Any]) -> Any:
    with private.compiler().autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_with({})
