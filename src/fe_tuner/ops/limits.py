"""The least time that a GPU's memory or arithmetic allows a graph."""

import math
from typing import NamedTuple

from .graph import Graph


class Limit(NamedTuple):
    memory_us: float
    arithmetic_us: float

    @property
    def time_us(self) -> float:
        return max(self.memory_us, self.arithmetic_us)


def limit(graph: Graph, bytes_per_us: float, multiplies_per_us: float) -> Limit:
    """The limit at these rates. Each tensor moves once through memory, so one that stays in L2 can beat it."""
    return Limit(bytes_moved(graph) / bytes_per_us, graph.multiplies / multiplies_per_us)


def bytes_moved(graph: Graph) -> int:
    # The gaps of a strided tensor are not read, and a broadcast one is read once.
    return sum(min(t.span, math.prod(t.shape)) * t.itemsize for t in graph.inputs + graph.outputs)


def work_depends_on_inputs(graph: Graph) -> bool:
    """Whether lengths that come with each call set the work. `limit` then counts every sequence as full."""
    return any(tensor.role in ("lengths", "offsets") for tensor in graph.inputs)
