"""Compiles Triton kernels side by side, into the kernels' cache on disk. Triton holds the GIL, so it takes processes.

They use no GPU, and start only as they are needed.
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, cast

from ..gpu.runtime import kernel_cache
from ..gpu.runtime.compiler import compile_kernel
from ..ops import Graph
from ..ops.kernel import Kernel
from ..program import Program
from ..search.bench import Bench, DeepBench, Trial
from .pool import ProcessPool, spare_cores

NOW, THIS_SEARCH, LATER_SEARCH = range(3)  # when a kernel is needed
_MOST_FREE_S = 10.0  # of waiting, that a search's budget does not count

_under_way: dict[tuple[str, str], tuple[int, Future[Any]]] = {}
_lock = threading.Lock()


@functools.cache
def pool() -> ProcessPool:
    return ProcessPool(spare_cores(), int, uses_gpu=False)


def start(kernels: Iterable[Kernel], capability: str, turn: int) -> list[Future[Any]]:
    """Queue the Triton kernels that are not on disk, unless they have as early a turn already."""
    started = []
    with _lock:
        for kernel in kernels:
            key = kernel.source, capability
            if kernel.language != "triton" or kernel_cache.has(*key):
                _under_way.pop(key, None)
                continue
            old_turn, future = _under_way.get(key, (turn, None))
            if not future or future.cancelled() or (turn < old_turn and future.cancel()):
                future = pool().submit(functools.partial(_compile, kernel, capability), turn)
                _under_way[key] = turn, future
            started.append(future)
    return started


def _compile(kernel: Kernel, capability: str) -> None:
    with contextlib.suppress(Exception):  # the search will say so
        compile_kernel(kernel, capability)


class _PooledBench:
    """Another bench, which finds its Triton kernels compiled. A search that compiles nothing ahead needs no process."""

    def __init__(self, bench: DeepBench, graph: Graph) -> None:
        self._bench, self._graph = bench, graph
        self._capability: str | None = None
        self._waited_s = 0.0
        self.started: list[Future[Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bench, name)

    def compile_ahead(self, kernels: Sequence[Kernel]) -> None:
        self._capability = self._bench.gpu().capability
        self.started += start(kernels, self._capability, THIS_SEARCH)
        self._bench.compile_ahead([kernel for kernel in kernels if kernel.language != "triton"])

    def check(self, program: Program, patience_s: float = math.inf) -> Trial:
        if self._capability:
            began = time.perf_counter()
            while waited_for := start(program.kernels_to_compile(self._graph), self._capability, NOW):
                futures.wait(waited_for)
                if not any(future.cancelled() for future in waited_for):  # as another search does when it ends
                    break
            self._waited_s += time.perf_counter() - began
        return self._bench.check(program, patience_s)

    def elapsed(self) -> float:
        """Without the wait for Triton, or a search with an empty cache would never reach its best candidates."""
        return self._bench.elapsed() - min(self._waited_s, _MOST_FREE_S)


@contextlib.contextmanager
def with_triton_pool(opening: AbstractContextManager[Any], graph: Graph) -> Iterator[Bench]:
    with opening as opened:
        bench = _PooledBench(opened, graph)
        try:
            yield cast(Bench, bench)
        finally:
            for future in bench.started:
                future.cancel()
