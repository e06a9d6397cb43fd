"""Prepares jobs side by side in several processes, since compiling is slow, and then measures them one at a time."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

Prepare = Callable[[Any], Callable[[], Any]]  # returns what measures the job


def _taken(next_job: Any, count: int) -> Iterator[int]:
    """The numbers of the jobs that no other process has taken."""
    while True:
        with next_job.get_lock():
            number, next_job.value = next_job.value, next_job.value + 1
        if number >= count:
            return
        yield number


def _serve(prepare: Prepare, jobs: Sequence[Any], next_job: Any, parent: Connection) -> None:
    import torch

    torch.set_num_threads(1)

    def prepare_all() -> dict[int, Any]:
        with torch.autograd.set_multithreading_enabled(False):
            return {number: prepare(jobs[number]) for number in _taken(next_job, len(jobs))}

    # cuDNN's choices are kept for each thread. Those made now, on a busy GPU, must stay behind in another.
    with ThreadPoolExecutor(1) as thread:
        measures = thread.submit(prepare_all).result()
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    parent.send("ready")
    parent.recv()
    torch.backends.cudnn.benchmark = True
    results = {number: measure() for number, measure in measures.items()}
    torch.cuda.empty_cache()
    parent.send(results)
    parent.recv()  # leaving would disturb the next one's turn
    os._exit(0)


def _answer(child: Connection, wait_s: float | None = None) -> Any:
    """None if it does not come in time, or the process has died."""
    try:
        return child.recv() if child.poll(wait_s) else None
    except EOFError:
        return None


def in_turns(
    prepare: Prepare, jobs: Sequence[Any], between: Callable[[], object] = lambda: None, patience_s: float = 86_400
) -> list[Any]:
    """The jobs' results. Put the slowest to prepare first. `between` runs on a quiet GPU, once all are prepared.

    A process that is still preparing after `patience_s` is stopped. Its jobs' results are None, as are a dead one's.
    """
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    count = min(len(jobs), len(os.sched_getaffinity(0)) * 5 // 4)
    context, children = multiprocessing.get_context("spawn"), []
    next_job = context.Value("i", 0)
    for _ in range(count):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(prepare, jobs, next_job, theirs), daemon=True)
        process.start()
        theirs.close()
        children.append((process, ours))
    deadline, ready = time.monotonic() + patience_s, []
    for process, child in children:
        if _answer(child, max(0.0, deadline - time.monotonic())):
            ready.append(child)
        else:
            process.kill()
            process.join()
    between()
    results, waiting = {}, []
    for child in ready:
        child.send("measure")
        if (measured := _answer(child)) is not None:
            results |= measured
            waiting.append(child)
    for child in waiting:
        child.send("leave")
    return [*map(results.get, range(len(jobs)))]
