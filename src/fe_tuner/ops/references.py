"""Finds an operation's example inputs and float64 reference, in the `reference.py` beside its graph.

They need NumPy, which loading a plan does without.
"""

import importlib
from collections.abc import Iterable
from typing import Any

from .graph import Computation, Graph
from .missing_data import Gap
from .sampling import Expected, Memory, Region


def _module(graph: Graph) -> Any:
    return importlib.import_module(f"{type(graph).__module__.rpartition('.')[0]}.reference")


def fill_inputs(graph: Computation, memory: Memory, hard: bool = False) -> None:
    """Write realistic random inputs or, with `hard`, those on which some plans are known to fail."""
    if isinstance(graph, Graph):
        return _module(graph).fill_inputs(graph, memory, hard)
    for tensor in graph.inputs:
        memory.randomize(tensor, deviation=0.5)


def reference(graph: Graph, memory: Memory, tf32: bool, region: Region | None = None) -> list[Expected]:
    """Compute a sample of the outputs in float64, without cuDNN. With a `region`, the sample covers that."""
    return _module(graph).expected(graph, memory, tf32, region)


def gaps(graph: Graph, memory: Memory) -> Iterable[Gap]:
    """The places worth planting an Inf or NaN in, one at a time."""
    return _module(graph).gaps(graph, memory)
