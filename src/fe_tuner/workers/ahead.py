"""Compiles the candidates of many light searches in other processes, while this one times them graph by graph."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

from ..candidates import all_sources
from ..errors import NoPlanError
from ..gpu.runtime import compiler
from ..gpu.runtime.catalog import Exported
from ..gpu.runtime.planner import GraphPlanner, precompile
from ..gpu.system.device import Device, open_device
from ..hardware import Gpu
from ..ops import Graph
from ..program import CudnnStep, Program
from ..search.bench import Bench
from ..search.options import Options
from ..search.search import first_to_try
from .pool import ProcessPool, compiling_pool

_FEWEST_GRAPHS, _FEWEST_PROCESSES = 6, 4  # to be worth the seconds that the processes take to start

Plans = dict[CudnnStep, Exported | str]
_waiting: dict[tuple[Device, Graph, Options], Future[Any]] = {}
_pools: dict[Device, ProcessPool] = {}


class _Compiled(NamedTuple):
    cubins: dict[tuple[str, str], bytes]
    plans: Plans


def start(device: Device, searches: Sequence[tuple[Graph, Options]]) -> None:
    """Begin to compile for these searches, which should then be made in the same order."""
    new = [(graph, options) for graph, options in searches if (device, graph, options) not in _waiting]
    if len(new) >= _FEWEST_GRAPHS and _pool(device).size >= _FEWEST_PROCESSES:
        for graph, options in new[1:]:  # the first is searched while the processes start
            job = functools.partial(_compile, device.ordinal, graph, options)
            _waiting[device, graph, options] = _pool(device).submit(job)


def collect(device: Device, graph: Graph, options: Options) -> Plans:
    """Wait for what was started for this search, if anything. Returns cuDNN's plans, and keeps the kernels."""
    future = _waiting.pop((device, graph, options), None)
    if not future or future.cancel() or not (compiled := future.result()):
        return {}
    compiler.handed_over.clear()
    compiler.handed_over.update(compiled.cubins)
    return compiled.plans


def abandon() -> None:
    while _waiting:
        _waiting.popitem()[1].cancel()


def stop_idle_processes() -> None:
    for pool in list(_pools.values()):
        pool.stop_idle()


def _pool(device: Device) -> ProcessPool:
    if device not in _pools:
        with device.current():
            _pools[device] = compiling_pool(device.ordinal, device.cupy.cuda.runtime.memGetInfo()[0])
    return _pools[device]


# The rest runs in workers.


class _Lists:
    """The part of a Bench that needs no buffers."""

    def __init__(self, planner: GraphPlanner) -> None:
        self._planner = planner

    def gpu(self) -> Gpu:
        return self._planner.device.platform.gpu

    def candidates(self) -> list[Program]:
        return self._planner.listed()

    def listed(self, inner: Graph) -> list[CudnnStep]:
        try:
            return self._planner.catalog(inner).listed()
        except NoPlanError:
            return []


def _compile(ordinal: int, graph: Graph, options: Options) -> _Compiled:
    device, compiled = open_device(ordinal), _Compiled({}, {})
    lists, capability = _Lists(GraphPlanner(graph, device, options.restrictions)), device.platform.gpu.capability
    for program in first_to_try(cast(Bench, lists), graph, options, all_sources()):
        for kernel in program.kernels_to_compile(graph):
            with contextlib.suppress(RuntimeError):  # the search will say so
                blob = compiler.compile_kernel(kernel, capability)
                if kernel.language == "cuda":  # Triton's are on disk now
                    compiled.cubins[kernel.source, capability] = blob
        if program.uses_cudnn and (program.cudnn_step.graph or graph).compiles_every_plan:
            exported = precompile(ordinal, graph, options.restrictions, program.cudnn_step)
            if isinstance(exported, str) or exported.blob:
                compiled.plans[program.cudnn_step] = exported
    return compiled
