"""Processes that compile plans side by side. Building a plan holds the GIL, so threads would not do."""

import contextlib
import functools
import itertools
import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..errors import Error
from ..gpu.system.device import open_device
from .process import Lost, Worker

_DEADLINE_S = 60.0
# Each compiling process has a CUDA context. Together they may take an eighth of the GPU's free memory.
_CONTEXT_BYTES, _MOST_COMPILERS = 600 * 2**20, 14


class ProcessPool:
    """Runs picklable functions in workers. One that takes its worker down gives None."""

    def __init__(self, size: int, warm_up: Callable[[], object], uses_gpu: bool = True) -> None:
        self.size, self._warm_up, self._uses_gpu = size, warm_up, uses_gpu
        self._threads = ThreadPoolExecutor(size, "fe_tuner pool")
        self._workers: set[Worker] = set()
        self._jobs: queue.PriorityQueue[tuple[int, int, Callable[[], Any], Future[Any]]] = queue.PriorityQueue()
        self._numbers = itertools.count()
        self._free: queue.LifoQueue[Worker | None] = queue.LifoQueue()  # so that none starts while another is idle
        for _ in range(size):
            self._free.put(None)

    def wake(self) -> list[Future[Any]]:
        """Start the processes that are not running. They end by themselves when they have been idle for a while."""
        if len(self._workers) == self.size and all(worker.alive for worker in list(self._workers)):
            return []
        return [self.submit(self._warm_up) for _ in range(self.size)]

    def submit(self, job: Callable[[], Any], turn: int = 0) -> Future[Any]:
        """Jobs start by their turns, and then in the order in which they came."""
        future: Future[Any] = Future()
        self._jobs.put((turn, next(self._numbers), job, future))
        self._threads.submit(self._run_next)
        return future

    def stop_idle(self) -> None:
        """End the processes that have no job. Later jobs start new ones."""
        idle = []
        with contextlib.suppress(queue.Empty):
            while True:
                idle.append(self._free.get_nowait())
        for worker in idle:
            self._free.put(None)
            if worker:
                self._workers.discard(worker)
                worker.stop()

    def _run_next(self) -> None:
        *_, job, future = self._jobs.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._run(job))
            except BaseException as error:  # noqa: BLE001  (raised again for whoever asks for the result)
                future.set_exception(error)

    def _run(self, job: Callable[[], Any]) -> Any:
        worker = self._free.get()
        try:
            if worker is None or not worker.alive:
                self._workers.discard(worker)
                self._workers.add(worker := Worker(self._uses_gpu))
            with contextlib.suppress(Lost, Error):
                return worker.call(_DEADLINE_S, "run", job)
        finally:
            self._free.put(worker)


def spare_cores(gpus_in_use: int = 1) -> int:
    """How many processes may compile for each GPU."""
    return max(1, min(_MOST_COMPILERS, len(os.sched_getaffinity(0)) // gpus_in_use - 2))


def compiling_pool(number: int, free_bytes: int, gpus_in_use: int = 1) -> ProcessPool:
    """A pool for one GPU. `gpus_in_use` share the machine's cores."""
    size = min(spare_cores(gpus_in_use), free_bytes // 8 // _CONTEXT_BYTES)
    return ProcessPool(max(1, size), functools.partial(_warm_up, number))


def _warm_up(number: int) -> None:
    open_device(number)
