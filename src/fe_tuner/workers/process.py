"""One worker process, as its parent sees it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import weakref
from multiprocessing.connection import Pipe
from typing import Any

from ..gpu.system import loader
from ..search.bench import Outcome


class Lost(Exception):
    """The worker crashed, missed its deadline or ended a slow run, and is gone."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


class Worker:
    """A worker, started with subprocess: multiprocessing needs a guard in the user's script, and fails in daemons."""

    def __init__(self, uses_gpu: bool = True) -> None:
        self._connection, theirs = Pipe()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (lives as long as the worker)
        ends = [theirs.fileno(), their_lifeline.fileno()]
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.serve", *map(str, ends), *loader.files_to_follow()],
            pass_fds=ends,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            env=os.environ | {"PYTHONPATH": path, "CUDA_LAUNCH_BLOCKING": "0"},  # blocking would spoil the timings
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        if uses_gpu:
            _workers.add(self)
        theirs.close()
        their_lifeline.close()

    @property
    def alive(self) -> bool:
        return not self._connection.closed and self._process.poll() is None

    def call(self, deadline_s: float, method: str, *arguments: Any) -> Any:
        value: Any
        try:
            self._connection.send((method, arguments))
            kind, value = self._connection.recv() if self._connection.poll(deadline_s) else ("late", "")
        except (EOFError, OSError):
            kind, value = "broken", self._last_words()
        except BaseException:  # interrupted, so its answer would be taken for that of the next call
            self.stop()
            raise
        if kind == "result":
            return value
        if kind == "error":
            raise value
        self.stop()
        if kind == "late":
            raise Lost("hang", f"it gave no answer in {deadline_s:g} s")
        raise Lost("slow" if self._process.returncode == -signal.SIGALRM else "crash", value)

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode or 0
        how = f"was killed by {signal.strsignal(-status)!r}" if status < 0 else f"ended with status {status}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 300))
        return f"the worker {how}. {' '.join(self._output.read().decode(errors='replace').split())}".strip()

    def stop(self, patience_s: float = 30.0) -> None:
        """Kill the worker, and wait until its GPU memory is free."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience_s)
        for resource in (self._connection, self._lifeline, self._output):
            resource.close()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def running_workers() -> int:
    """How many there are that use a GPU."""
    return sum(worker.alive for worker in list(_workers))
