"""Replays a call as a CUDA graph, which costs the host a quarter of what a launch through cuDNN does."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

from .device import Device
from .executor import Executable

# A longer plan keeps the GPU busy while the host makes the next call.
_HOST_BOUND_US = 50.0
_FIRST_THRESHOLD, _MOST_GRAPHS, _MOST_COUNTED = 16, 32, 512
_RELAXED_CAPTURE, _KERNEL_NODE, _BUFFER_ID = 2, 0, 7


def worth_replaying(time_us: float | None) -> bool:
    return (time_us or 0) < _HOST_BOUND_US and os.environ.get("FE_TUNER_CUDA_GRAPHS") != "0"


@functools.cache
def _driver() -> ctypes.PyDLL:
    """For three calls that CuPy lacks. They are too short to be worth giving up the GIL."""
    driver = ctypes.PyDLL("libcuda.so.1")
    driver.cuPointerGetAttribute.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64]
    return driver


@contextlib.contextmanager
def _beside_any_capture() -> Iterator[None]:
    """Making or destroying a graph would otherwise break a capture that the application has under way."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _has_only_kernels(graph: int) -> bool:
    count, kind, nodes = ctypes.c_size_t(64), ctypes.c_int(), (ctypes.c_void_p * 64)()
    if _driver().cuGraphGetNodes(ctypes.c_void_p(graph), nodes, ctypes.byref(count)) or count.value >= 64:
        return False
    return all(
        not _driver().cuGraphNodeGetType(ctypes.c_void_p(node), ctypes.byref(kind)) and kind.value == _KERNEL_NODE
        for node in nodes[: count.value]
    )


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
        self._id = ctypes.c_uint64()
        self._ask_id = functools.partial(_driver().cuPointerGetAttribute, ctypes.addressof(self._id), _BUFFER_ID)

    def _allocations(self, key: tuple[int, ...]) -> list[int]:
        """A kernel knows only addresses, but a memset is tied to its allocation, which may have been replaced."""
        return [0 if self._ask_id(address) else self._id.value for address in key]

    def run(self, addresses: list[int], workspace: int, stream: int) -> None:
        """The stream must not be capturing."""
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
