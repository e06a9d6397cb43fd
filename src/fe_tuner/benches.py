"""Where a builder's graph is timed: in this process, or for a deep search in workers."""

import functools
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager

from .gpu import bench, inputs
from .gpu.device import Device, open_device
from .gpu.planner import precompile
from .ops import Graph
from .search.bench import Bench
from .search.options import Options
from .workers.bench import Compilers, open_worker_bench
from .workers.farm import Farm

# Each compiling process has a CUDA context. Together they may take an eighth of the GPU's free memory.
_CONTEXT_BYTES, _MOST_COMPILERS = 600 * 2**20, 14


def open_gpu_bench(
    device: Device, graph: Graph, options: Options, given: Mapping[str, int] | None = None
) -> AbstractContextManager[Bench]:
    """An unlisted configuration may crash or hang its process, so a deep search never runs in the caller's."""
    if options.search != "deep":
        return bench.open_graph_bench(device, graph, options, given)
    copies = inputs.to_host(graph, given or {}, device)
    opener = functools.partial(bench.open_bench_in_worker, device.ordinal, graph, options, copies)
    compilers = Compilers(_farm(device), functools.partial(precompile, device.ordinal, graph, options.restrictions))
    return open_worker_bench(opener, place=device.ordinal, lock=device.tuning_lock, compilers=compilers)


@functools.cache
def _farm(device: Device) -> Farm:
    with device.current():
        free_bytes, _ = device.cupy.cuda.runtime.memGetInfo()
    size = min(_MOST_COMPILERS, len(os.sched_getaffinity(0)) - 2, free_bytes // 8 // _CONTEXT_BYTES)
    return Farm(max(1, size), functools.partial(_warm_up, device.ordinal))


def _warm_up(ordinal: int) -> None:
    open_device(ordinal)
