"""A batch on this machine's GPUs."""

import contextlib
import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence

from ..cache import Store
from ..cache.choose import covering
from ..errors import CacheError, NoPlanError
from ..plans.tuning import Tuned, stored_or_searched
from ..search.bench import Bench
from ..workers.foresight import Foresight
from .machines import Machine
from .work import Job, Row

_FORESEEN_JOBS = 32
_THREADS = 2  # for each GPU


def tune_locally(jobs: Sequence[Job], machines: Sequence[Machine], store: Store) -> Generator[Row, None, None]:
    """Run every job once for each GPU model, and store each result as it comes. GPUs of one model share its jobs."""
    waiting = {machine.platform: deque(jobs) for machine in machines}
    finished: queue.SimpleQueue[list[Row] | BaseException] = queue.SimpleQueue()
    foresight, foreseen = Foresight(), dict.fromkeys(waiting, 0)

    def look_ahead(machine: Machine) -> None:
        """Have the kernels of the next few searches compiled."""
        platform = machine.platform
        taken = len(jobs) - len(waiting[platform])
        first, foreseen[platform] = max(taken - _THREADS, foreseen[platform]), taken + _FORESEEN_JOBS
        for job in jobs[first : foreseen[platform]] if machine.compiles else ():
            if not covering(store.entries(job.graph.key), job.graph, platform, job.options):
                foresight.expect(job.graph, job.options, platform.gpu)

    def drive(machine: Machine, gpu_lock: threading.Lock) -> None:
        while True:
            try:
                job = waiting[machine.platform].popleft()
            except IndexError:
                return
            try:
                finished.put(_tune(job, machine, gpu_lock, store, functools.partial(look_ahead, machine)))
            except BaseException as error:  # noqa: BLE001  (raised again in the caller's thread)
                return finished.put(error)

    with contextlib.ExitStack() as stack:
        stack.callback(foresight.stop)
        for pending in waiting.values():
            stack.callback(pending.clear)
        for machine in machines:
            # Two threads take turns, so that the GPU goes on while a result is stored. Ctrl-C waits for neither.
            for turns in [(machine, threading.Lock())] * _THREADS:
                threading.Thread(target=drive, args=turns, daemon=True).start()
        for _ in range(len(jobs) * len(waiting)):
            if isinstance(rows := finished.get(), BaseException):
                raise rows
            yield from rows


def _tune(
    job: Job, machine: Machine, gpu_lock: threading.Lock, store: Store, on_search: Callable[[], None]
) -> list[Row]:
    started = time.perf_counter()

    @contextlib.contextmanager
    def bench() -> Iterator[Bench]:
        nonlocal started
        if fault := store.write_fault(job.graph.key):
            raise CacheError(f"not searched: {fault}")
        on_search()
        with gpu_lock:
            started = time.perf_counter()  # waiting for the GPU is not this graph's time
            with machine.open_bench(job.graph, job.options) as opened:
                yield opened

    outcome: Tuned | str
    try:
        outcome = stored_or_searched(
            job.graph, job.options, machine.platform, bench, store, job.name, None, job.other_names
        )
    except (NoPlanError, CacheError) as error:
        outcome = str(error)
    return job.rows(machine.platform, outcome, time.perf_counter() - started)
