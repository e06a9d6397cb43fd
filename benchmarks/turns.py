"""Prepares jobs side by side, since compiling is slow. Each is measured once it is ready, with the rest suspended."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

Prepare = Callable[[Any], Callable[[], Any]]  # returns what measures the job


def _serve(prepare: Prepare, job: Any, parent: Connection) -> None:
    import torch

    torch.set_num_threads(1)

    def prepared() -> Callable[[], Any]:
        with torch.autograd.set_multithreading_enabled(False):
            return prepare(job)

    # cuDNN's choices are kept for each thread. Those made now, on a busy GPU, must stay behind in another.
    with ThreadPoolExecutor(1) as thread:
        measure = thread.submit(prepared).result()
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()
    torch.backends.cudnn.benchmark = True
    parent.send(measure())


def _answer(child: Connection) -> Any:
    """None if the process has died."""
    with contextlib.suppress(EOFError):
        return child.recv()


def _with_descendants(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process := psutil.Process(pid), *process.children(recursive=True)]
    return found


def _do(action: Callable[[psutil.Process], None], processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process)


@contextlib.contextmanager
def _suspended(pids: Iterable[int]) -> Iterator[None]:
    _do(psutil.Process.suspend, processes := _with_descendants(pids))
    try:
        yield
    finally:
        _do(psutil.Process.resume, processes)


def in_turns(
    prepare: Prepare,
    jobs: Sequence[Any],
    turn: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    patience_s: float = 86_400,
) -> list[Any]:
    """The jobs' results, each from a process of its own. Put the slowest to prepare first.

    `turn()` is held round each measurement, so a lock can keep the others from being stopped while they time something.
    A result is None if its process died, or was still preparing after `patience_s`.
    """
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + patience_s
    waiting, running, results = list(enumerate(jobs)), dict[Any, tuple[int, int]](), {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < len(os.sched_getaffinity(0)):
                (number, job), (ours, theirs) = waiting.pop(0), context.Pipe()
                (process := context.Process(target=_serve, args=(prepare, job, theirs), daemon=True)).start()
                theirs.close()
                running[ours] = number, process.pid
            for child in wait(running, deadline - time.monotonic()):
                number, own = running.pop(child)
                if _answer(child):
                    with turn(), _suspended(pid for _, pid in running.values()):
                        child.send("measure")
                        results[number] = _answer(child)
                _do(psutil.Process.kill, _with_descendants([own]))
    finally:
        _do(psutil.Process.kill, _with_descendants(pid for _, pid in running.values()))
    return [*map(results.get, range(len(jobs)))]
