"""Prepares jobs side by side in several processes, since compiling is slow, and then measures them one at a time."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

Prepare = Callable[[Any], Callable[[], Any]]  # returns what measures the job


def _serve(prepare: Prepare, jobs: Sequence[Any], parent: Connection) -> None:
    import torch

    torch.set_num_threads(1)

    def prepare_all() -> list[Any]:
        with torch.autograd.set_multithreading_enabled(False):
            return [prepare(job) for job in jobs]

    # cuDNN's choices are kept for each thread. Those made now, on a busy GPU, must stay behind in another.
    with ThreadPoolExecutor(1) as thread:
        measures = thread.submit(prepare_all).result()
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    parent.send("ready")
    parent.recv()
    torch.backends.cudnn.benchmark = True
    results = [measure() for measure in measures]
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
    """The jobs' results. `between` runs on a quiet GPU, once all are prepared.

    A process that is still preparing after `patience_s` is stopped. Its jobs' results are None, as are a dead one's.
    """
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    count = min(len(jobs), len(os.sched_getaffinity(0)) * 5 // 4)
    context, children = multiprocessing.get_context("spawn"), []
    for first in range(count):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(prepare, jobs[first::count], theirs), daemon=True)
        process.start()
        theirs.close()
        children.append((process, ours))
    deadline, ready = time.monotonic() + patience_s, {}
    for first, (process, child) in enumerate(children):
        if _answer(child, max(0.0, deadline - time.monotonic())):
            ready[first] = child
        else:
            process.kill()
            process.join()
    between()
    results: list[Any] = [None] * len(jobs)
    waiting = []
    for first, child in ready.items():
        child.send("measure")
        if measured := _answer(child):
            results[first::count] = measured
            waiting.append(child)
    for child in waiting:
        child.send("leave")
    return results
