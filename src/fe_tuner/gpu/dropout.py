"""Asks cuDNN which attention weights it drops, which the reference needs to know."""

from ..ops import Graph
from ..search.options import Restrictions
from .device import open_device
from .planner import GraphPlanner


def run_first_guess(graph: Graph, addresses: list[int]) -> None:
    """On the current device and stream. Every candidate is then checked against this one plan's mask."""
    device = open_device()
    _, executable = GraphPlanner(graph, device, Restrictions()).first_guess()
    workspace, stream = device.cupy.cuda.alloc(executable.workspace_bytes), device.cupy.cuda.get_current_stream()
    executable.run(addresses, workspace.ptr, stream.ptr)
    stream.synchronize()
