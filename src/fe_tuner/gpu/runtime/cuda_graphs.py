"""Captures work as a CUDA graph, to look into it or to replay it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..system import loader
from ..system.device import Device

Work = Callable[[int], object]  # queues something on the stream that it is given

# A launch of a graph costs the GPU over a microsecond, and each kernel that waits for the last saves under one in it.
_WAITING_KERNELS_TO_PAY = 3


@contextlib.contextmanager
def beside_any_capture() -> Iterator[None]:
    """Relax this thread's capture mode, so that what it does breaks no capture of the application's."""
    cuda = loader.bindings()
    _, mode = cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(mode)


@contextlib.contextmanager
def captured(device: Device, work: Work, stream: int = 0) -> Iterator[int]:
    """The work as a CUDA graph, which has not run. Raises RuntimeError if it cannot be captured.

    It is captured on `stream`, which nothing else may use meanwhile, or else on the device's own.
    """
    runtime, stream = device.cupy.cuda.runtime, stream or device.capture_stream.ptr
    with contextlib.ExitStack() as stack:
        with device.lock:
            runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
            try:
                work(stream)
            finally:
                graph = runtime.streamEndCapture(stream)
                stack.callback(runtime.graphDestroy, graph)
        yield graph


def checked(answer: tuple[Any, ...]) -> Any:
    """What a function of the driver returns after its status. Raises RuntimeError if it failed."""
    if answer[0]:
        raise RuntimeError(answer[0].name)
    return answer[1] if len(answer) == 2 else answer[1:]


class Node(NamedTuple):
    handle: Any
    kind: str  # "KERNEL", "MEMSET" and so on
    after: tuple[int, ...]  # the positions of the nodes that it depends on
    starts_early: bool  # whether it is launched before those have ended


def nodes_of(graph: int) -> list[Node]:
    """The graph's nodes, in the order of their capture. Raises RuntimeError with a driver before CUDA 12.3."""
    cuda = loader.bindings()
    get_edges = getattr(cuda, "cuGraphGetEdges_v2", cuda.cuGraphGetEdges)  # CUDA 13 dropped the suffix
    handles, _ = checked(cuda.cuGraphGetNodes(graph, cuda.cuGraphGetNodes(graph)[-1]))
    *edges, _ = checked(get_edges(graph, get_edges(graph)[-1]))
    positions = {int(handle): position for position, handle in enumerate(handles)}
    kinds = (checked(cuda.cuGraphNodeGetType(handle)).name.removeprefix("CU_GRAPH_NODE_TYPE_") for handle in handles)
    nodes = [Node(handle, kind, (), False) for handle, kind in zip(handles, kinds)]
    for source, target, data in zip(*edges):
        node = nodes[positions[int(target)]]
        after = (*node.after, positions[int(source)])
        nodes[positions[int(target)]] = node._replace(after=after, starts_early=bool(data.type))
    return nodes


class CudaGraph:
    """Work on fixed addresses, ready to be launched. Raises RuntimeError if it cannot be captured."""

    def __init__(self, device: Device, work: Work, stream: int = 0) -> None:
        runtime = device.cupy.cuda.runtime
        self.only_kernels = self.stays_on_the_gpu = self.saves_gpu_time = False
        with beside_any_capture(), captured(device, work, stream) as graph:
            instance = runtime.graphInstantiate(graph)
            weakref.finalize(self, _destroy, device, instance).atexit = False
            with contextlib.suppress(RuntimeError):
                nodes = nodes_of(graph)
                self.only_kernels = all(node.kind == "KERNEL" for node in nodes)
                self.stays_on_the_gpu = all(map(_stays_on_the_gpu, nodes))
                waiting = sum(node.kind == "KERNEL" and not node.starts_early for node in nodes)
                self.saves_gpu_time = waiting >= _WAITING_KERNELS_TO_PAY
        self.launch = functools.partial(runtime.graphLaunch, instance)  # takes the stream; needs the device's lock


def _stays_on_the_gpu(node: Node) -> bool:
    if node.kind != "MEMCPY":
        return node.kind in ("KERNEL", "MEMSET", "EMPTY")
    cuda = loader.bindings()
    copy, on_gpu = checked(cuda.cuGraphMemcpyNodeGetParams(node.handle)), cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
    memory_type = _pointer_attribute("MEMORY_TYPE")
    is_declared = cuda.CUmemorytype.CU_MEMORYTYPE_HOST not in (copy.srcMemoryType, copy.dstMemoryType)
    return is_declared and all(memory_type(address)[1] == on_gpu for address in (copy.srcDevice, copy.dstDevice))


def allocation_of(address: int) -> int | None:
    """The driver's number for the allocation at an address, which no later one shares. None if there is none."""
    status, number = _pointer_attribute("BUFFER_ID")(address)
    return None if status else number


@functools.cache
def _pointer_attribute(name: str) -> Callable[[Any], tuple[Any, Any]]:
    cuda = loader.bindings()
    return functools.partial(
        cuda.cuPointerGetAttribute, getattr(cuda.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    )


def _destroy(device: Device, instance: int) -> None:
    if not device.forked:
        with beside_any_capture(), contextlib.suppress(RuntimeError):
            device.cupy.cuda.runtime.graphExecDestroy(instance)
