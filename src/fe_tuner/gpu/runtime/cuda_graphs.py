"""Replays a call as a CUDA graph, which costs the host a quarter of what a launch through cuDNN does."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

from ..system import loader
from ..system.device import Device
from .executor import Executable

# A longer plan keeps the GPU busy while the host makes the next call.
_HOST_BOUND_US = 50.0
_FIRST_THRESHOLD, _MOST_GRAPHS, _MOST_COUNTED = 16, 32, 512


def worth_replaying(time_us: float | None) -> bool:
    return (time_us or 0) < _HOST_BOUND_US and os.environ.get("FE_TUNER_CUDA_GRAPHS") != "0"


@contextlib.contextmanager
def _beside_any_capture() -> Iterator[None]:
    """Relax the capture mode, so that making or destroying a graph breaks no capture of the application."""
    cuda = loader.bindings()
    _, mode = cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(mode)


def _has_only_kernels(graph: int) -> bool:
    cuda = loader.bindings()
    _, nodes, _ = cuda.cuGraphGetNodes(graph, cuda.cuGraphGetNodes(graph)[2])
    return all(cuda.cuGraphNodeGetType(node)[1] == cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL for node in nodes)


class CudaGraph:
    """One call on fixed addresses. Raises RuntimeError if the plan cannot be captured."""

    def __init__(self, executable: Executable, addresses: list[int], workspace: int, weights: int = 0) -> None:
        runtime = executable.device.cupy.cuda.runtime
        with _beside_any_capture(), executable.captured(addresses, workspace, weights) as graph:
            self.only_kernels = _has_only_kernels(graph)
            instance = runtime.graphInstantiate(graph)
            weakref.finalize(self, _destroy, executable.device, instance).atexit = False
        self.launch = functools.partial(runtime.graphLaunch, instance)  # takes the stream; needs the device's lock


def _destroy(device: Device, instance: int) -> None:
    if not device.forked:
        with _beside_any_capture(), contextlib.suppress(RuntimeError):
            device.cupy.cuda.runtime.graphExecDestroy(instance)


class Replays:
    """The calls of one plan that keep coming with the same addresses, as they do from a caching allocator."""

    def __init__(self, executable: Executable) -> None:
        self._executable, self._lock = executable, executable.device.lock
        self._graphs: dict[tuple[int, ...], tuple[CudaGraph, Any]] = {}
        self._counts: dict[tuple[int, ...], int] = {}
        self._threshold: float = _FIRST_THRESHOLD

    def _allocations(self, key: tuple[int, ...]) -> list[int | None]:
        """Each address's allocation. A kernel knows only addresses, but a memset is tied to its allocation."""
        cuda = loader.bindings()
        return [cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID, a)[1] for a in key]

    def run(self, addresses: list[int], workspace: int, stream: int) -> None:
        """Launch the call, as a CUDA graph if it has one. The stream must not be capturing."""
        key = (*addresses, workspace)
        with self._lock:
            if known := self._graphs.get(key):
                graph, allocations = known
                if allocations is None or allocations == self._allocations(key):
                    return graph.launch(stream)
                del self._graphs[key]
            self._executable.run(addresses, workspace, stream)
            self._counts[key] = count = self._counts.get(key, 0) + 1
            if count >= self._threshold:
                self._capture(key)
            elif len(self._counts) > _MOST_COUNTED:
                self._counts.clear()

    def _capture(self, key: tuple[int, ...]) -> None:
        del self._counts[key]
        if len(self._graphs) == _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
            self._threshold *= 1.1  # so that too many sets of buffers cannot keep it capturing
        try:
            graph = CudaGraph(self._executable, list(key[:-1]), key[-1])
        except RuntimeError:
            self._threshold = float("inf")
        else:
            self._graphs[key] = graph, None if graph.only_kernels else self._allocations(key)
