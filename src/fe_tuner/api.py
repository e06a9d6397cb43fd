"""tune, load and preload."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import arguments
from .cache import CachePath, open_store
from .cache.choose import Miss
from .errors import ArgumentError
from .gpu.device import open_device
from .ops import Graph
from .plan import Plan
from .search.options import Options
from .serving import Plans
from .subjects import ON_MISS, GraphSubject, subject_for


def tune(
    graph: Any,
    limit: int = 10,
    *,
    search: str = "heuristic",
    budget: float | str | None = None,
    inputs: Any = None,
    force: bool = False,
    cold_l2: bool = False,
    max_workspace: int | str | None = None,
    deterministic: bool = False,
    tf32: bool = True,
    forms: bool = True,
    constant_weights: bool = False,
    device: Any = None,
    cache: CachePath = None,
) -> Plan:
    """Time `limit` of cuDNN's plans (0 for all), check them, and store and return the fastest right one.

    `search="deep"` goes on, for `budget` seconds, through knobs and equivalent forms. `cold_l2` empties the L2 cache
    before each timed run.

    `graph` comes from a builder, or is your own `cudnn.pygraph`. Nothing is timed if a stored search with the same
    restrictions looked at least as hard, unless `force` is set.
    """
    options = Options().updated(
        limit=limit,
        search=search,
        budget=budget,
        force=force,
        cold_l2=cold_l2,
        max_workspace=max_workspace,
        deterministic=deterministic,
        tf32=tf32,
        forms=forms,
        constant_weights=constant_weights,
    )
    return subject_for(graph, options, device, open_store(cache), "heuristic").tuned(inputs)


def load(
    graph: Any,
    *,
    on_miss: str = "heuristic",
    record_misses: CachePath = None,
    max_workspace: int | str | None = None,
    deterministic: bool = False,
    tf32: bool = True,
    forms: bool = True,
    constant_weights: bool = False,
    device: Any = None,
    cache: CachePath = None,
) -> Plan:
    """The stored plan for a graph. With none, `on_miss` gives cuDNN's first guess, tunes, or raises CacheMiss."""
    options = Options().updated(
        max_workspace=max_workspace,
        deterministic=deterministic,
        tf32=tf32,
        forms=forms,
        constant_weights=constant_weights,
    )
    on_miss, misses_file = arguments.choice("on_miss", on_miss, ON_MISS), _misses_file(record_misses)
    if misses_file and not isinstance(graph, Graph):
        raise ArgumentError("record_misses needs a builder's graph: a workload file cannot describe anything else")
    subject = subject_for(graph, options, device, open_store(cache), on_miss)
    found = subject.stored()
    if not isinstance(found, Miss):
        return found
    if misses_file:
        from .workload import misses

        misses.record_misses(misses_file, [(graph, subject.options)])
    return subject.handle(found)


def preload(
    path: str | os.PathLike[str],
    *,
    on_miss: str = "heuristic",
    record_misses: CachePath = None,
    max_workspace: int | str | None = None,
    deterministic: bool | None = None,
    tf32: bool | None = None,
    forms: bool | None = None,
    constant_weights: bool | None = None,
    device: Any = None,
    cache: CachePath = None,
) -> Plans:
    """Load the plans of a workload file, by name. Arguments other than None override the file."""
    from .workload.reader import read_workloads

    on_miss, misses_file = arguments.choice("on_miss", on_miss, ON_MISS), _misses_file(record_misses)
    overrides = {
        "max_workspace": max_workspace,
        "deterministic": deterministic,
        "tf32": tf32,
        "forms": forms,
        "constant_weights": constant_weights,
    }
    with contextlib.nullcontext() if on_miss == "tune" else _no_garbage_collection():
        items = read_workloads([path], overrides)
        store, gpu = open_store(cache), open_device(device)
        gpu.start_cublas()
        return Plans(
            str(path),
            items,
            lambda item: GraphSubject(item.graph, item.options._replace(force=False), gpu, store, on_miss, item.name),
            misses_file,
        )


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Loading makes enough objects to set off a full collection, which takes 90 ms once PyTorch is imported."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _misses_file(path: CachePath) -> Path | None:
    if path is not None and not (isinstance(path, str | os.PathLike) and Path(path).name):
        raise ArgumentError(f"record_misses must be the path of a file, not {path!r}")
    return None if path is None else Path(os.path.expanduser(path)).absolute()
