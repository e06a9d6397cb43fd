"""Chooses how a short plan's calls are launched, so that neither the host nor the GPU loses time.

A CUDA graph costs the host least, but the GPU up to 4 µs more, since its first kernel cannot start early. So it is used
only while the GPU waits for the host, or where it is faster on the GPU too. Other calls launch the kernels directly.
"""

import contextlib
import functools
import os
import time
from collections.abc import Sequence

from ..system import loader
from .arrays import Library
from .cuda_graphs import CudaGraph, allocation_of, beside_any_capture
from .direct import DirectLaunch
from .executor import Executable
from .pointers import trial_addresses

_SHORT_US = 50.0  # a longer plan keeps the GPU busy while the host makes the next call
_FIRST_THRESHOLD, _MOST_GRAPHS, _MOST_COUNTED = 16, 32, 512
_TRUSTED_S = 0.001  # how long after the GPU was seen waiting it is taken to be

Addresses = tuple[int, ...]  # of the inputs, the outputs, the workspace, and the prepared weights or 0


def needs_launcher(time_us: float | None) -> bool:
    return (time_us or 0) < _SHORT_US and os.environ.get("FE_TUNER_CUDA_GRAPHS") != "0"


class Launcher:
    """Its calls either all have prepared weights, or none has. The stream must not be capturing."""

    def __init__(self, executable: Executable) -> None:
        self._executable, self._device, self._cuda = executable, executable.device, loader.bindings()
        self._relaxed = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._graphs: dict[Addresses, tuple[CudaGraph, list[int | None] | None]] = {}
        self._counts: dict[Addresses, int] = {}
        self._threshold: float = _FIRST_THRESHOLD
        self._direct: DirectLaunch | None = None
        self._calls, self._waiting_until = 0, 0.0

    def run(self, library: Library, addresses: Addresses, stream: int) -> None:
        with self._device.lock:
            known = self._graphs.get(addresses)
            if known and (known[0].saves_gpu_time or self._gpu_waits(stream)):
                graph, allocations = known
                if allocations is None or allocations == self._allocations(addresses):
                    return graph.launch(stream)
                del self._graphs[addresses]
            # Another plan may have lowered a kernel's limit on shared memory, which cuDNN sets again.
            if not (self._direct and self._direct.run(addresses, stream)):
                self._through_cudnn(addresses, stream)
            if not known:
                self._count(library, addresses)

    def fix(self, library: Library, addresses: Addresses) -> None:
        """Prepare both ways at once, for buffers that stay allocated."""
        with self._device.lock:
            self._learn(library, addresses)
            self._capture(addresses, stay_allocated=True)

    def _through_cudnn(self, addresses: Sequence[int], stream: int) -> None:
        *buffers, workspace, weights = addresses
        self._executable.run(buffers, workspace, stream, weights)

    def _gpu_waits(self, stream: int) -> bool:
        now = time.perf_counter()
        if now >= self._waiting_until:
            exchange = self._cuda.cuThreadExchangeStreamCaptureMode  # as `beside_any_capture`, which is slower
            _, mode = exchange(self._relaxed)
            [busy] = self._cuda.cuStreamQuery(stream)
            exchange(mode)
            if busy:
                return False
            self._waiting_until = now + _TRUSTED_S
        return True

    def _allocations(self, addresses: Addresses) -> list[int | None]:
        """Each address's allocation. A kernel knows only addresses, but a graph's memset is tied to its allocation."""
        return [allocation_of(address) for address in addresses if address]

    def _count(self, library: Library, addresses: Addresses) -> None:
        """A caching allocator keeps handing out the same addresses, and those get a graph."""
        self._calls += 1
        if self._calls == _FIRST_THRESHOLD:
            self._learn(library, addresses)
        self._counts[addresses] = count = self._counts.get(addresses, 0) + 1
        if count >= self._threshold:
            del self._counts[addresses]
            self._capture(addresses)
        elif len(self._counts) > _MOST_COUNTED:
            self._counts.clear()

    def _learn(self, library: Library, addresses: Addresses) -> None:
        """Whatever goes wrong, an old driver or too little memory say, calls still go through cuDNN."""
        count = len(addresses)
        with beside_any_capture(), contextlib.suppress(RuntimeError, MemoryError, AttributeError):
            # Nothing runs on it, but a memset cannot even be captured without real memory.
            memory = library.scratch(self._executable.largest_written_bytes + 1024 * count)
            trials = trial_addresses(library.scratch_address(memory), count, workspace=count - 2)
            others = [tuple(new if old else 0 for old, new in zip(addresses, trial)) for trial in trials]
            self._direct = DirectLaunch(self._device, self._through_cudnn, [addresses, *others])
        self._device.forget_error()

    def _capture(self, addresses: Addresses, stay_allocated: bool = False) -> None:
        if len(self._graphs) == _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
            self._threshold *= 1.1  # so that too many sets of buffers cannot keep it capturing
        try:
            graph = CudaGraph(self._device, functools.partial(self._through_cudnn, addresses))
        except RuntimeError:
            self._threshold = float("inf")
        else:
            self._graphs[addresses] = (
                graph,
                None if stay_allocated or graph.only_kernels else self._allocations(addresses),
            )
