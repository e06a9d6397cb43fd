"""Where a builder's graph is timed: in this process, or in workers."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ..errors import SetupError
from ..gpu.runtime.planner import precompile
from ..gpu.system import driver, loader
from ..gpu.system.device import Device, open_device
from ..gpu.system.sharing import processes_on
from ..hardware import Platform
from ..ops import Graph
from ..search.bench import Bench
from ..search.options import Options
from ..search.patience import may_have_very_slow_plans
from . import ahead
from .bench import Compilers, open_worker_bench, run_in_worker
from .pool import ProcessPool, compiling_pool
from .process import running_workers
from .triton_pool import with_triton_pool

log = logging.getLogger("fe_tuner")

BUSY_GPU = "GPU %d is in use by %d other process(es), which will spoil the timings"
_warned: set[int] = set()


class Facts(NamedTuple):
    platform: Platform
    free_bytes: int
    other_processes: int


class RemoteGpu:
    """A GPU that this process uses through workers alone. `gpus_in_use` share the machine's cores."""

    def __init__(self, number: int, gpus_in_use: int = 1) -> None:
        self._number, self._gpus_in_use = number, gpus_in_use
        self.facts: Facts = run_in_worker(functools.partial(_facts, number), place=number)

    @functools.cached_property
    def _pool(self) -> ProcessPool:
        return compiling_pool(self._number, self.facts.free_bytes, self._gpus_in_use)

    def open_bench(
        self, graph: Graph, options: Options, inputs: Mapping[str, bytes] | None = None, lock: Any = None
    ) -> AbstractContextManager[Bench]:
        opener = functools.partial(_open_bench, self._number, graph, options, inputs or {})
        compilers = None
        if options.search == "deep":
            compilers = Compilers(self._pool, functools.partial(precompile, self._number, graph, options.restrictions))
        return with_triton_pool(open_worker_bench(opener, place=self._number, lock=lock, compilers=compilers), graph)


_remote_gpu = functools.cache(RemoteGpu)


def open_gpu_bench(
    device: Device, graph: Graph, options: Options, given: Mapping[str, int], in_worker: bool = False
) -> AbstractContextManager[Bench]:
    """Open a bench in this process, or in a worker where a candidate may crash, hang or run for minutes."""
    from ..gpu.measure import bench, inputs

    warn_of_other_processes(device.ordinal)
    if driver.launches_block():
        log.warning("CUDA_LAUNCH_BLOCKING would spoil the timings, so %r is tuned in a worker without it", graph)
    elif options.search != "deep" and not in_worker and not may_have_very_slow_plans(graph):
        plans = ahead.collect(device, graph, options)
        return with_triton_pool(bench.open_graph_bench(device, graph, options, given, plans), graph)
    copies = inputs.to_host(graph, given, device)
    return _remote_gpu(device.ordinal).open_bench(graph, options, copies, device.tuning_lock)


def warn_of_other_processes(number: int) -> None:
    """Warn once for each GPU, if it has users beside this process and its workers."""
    if number not in _warned and (others := processes_on(number) - 1 - running_workers()) > 0:
        _warned.add(number)
        log.warning(BUSY_GPU, number, others)


# The rest runs in workers.


@functools.cache
def _facts(number: int) -> Facts:
    with ThreadPoolExecutor(1) as thread:  # the driver starts while the libraries load
        counting = thread.submit(processes_on, number)  # before this process joins them
        with contextlib.suppress(SetupError):  # a missing GPU is the first thing to report
            loader.frontend(), loader.cupy()
        others = counting.result()
    device = open_device(number)
    with device.current():
        return Facts(device.platform, device.cupy.cuda.runtime.memGetInfo()[0], others)


def _open_bench(
    number: int, graph: Graph, options: Options, copies: Mapping[str, bytes]
) -> AbstractContextManager[Bench]:
    from ..gpu.measure import bench, inputs

    device = open_device(number)
    return bench.open_graph_bench(device, graph, options, inputs.to_device(copies, device))
