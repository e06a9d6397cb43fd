"""Runs a Program. The same executor serves timing, checking and serving."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from ..ops import Computation
from ..ops.kernel import Kernel
from . import loader
from .device import Device

# Takes the address of each input and output, then the workspace's address and the stream.
Launch = Callable[[list[Any], int, int], None]

_PRIVATE_PARAMETERS = ["user_ptrs_array", "n_user", "workspace", "handle", "plan_index"]


class Executable:
    """A Program that is ready to run on one device."""

    def __init__(self, device: Device, launches: Sequence[Launch], workspace_bytes: int) -> None:
        self.device = device
        self.launches = tuple(launches)
        self.workspace_bytes = workspace_bytes

    def run(self, addresses: list[Any], workspace: int, stream: int) -> None:
        """Queue the work. The device's context must be current."""
        device = self.device
        with device.lock:
            if device.handle.stream != stream:
                device.cudnn.set_stream(device.handle, stream)
            for launch in self.launches:
                launch(addresses, workspace, stream)

    def warm_up(self, graph: Computation) -> None:
        """Load the kernels now, so that the first call does not stall. They are captured and never run."""
        runtime, stream = self.device.cupy.cuda.runtime, self.device.capture_stream.ptr
        pretend = [(1 + position) << 42 for position in range(len(graph.inputs + graph.outputs) + 1)]
        # A plan that cannot be captured just loads its kernels at its first call.
        with self.device.planning(), contextlib.suppress(RuntimeError):
            runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
            try:
                self.run(pretend[1:], pretend[0], stream)
            finally:
                runtime.graphDestroy(runtime.streamEndCapture(stream))


def cudnn_launch(device: Device, pygraph: Any, index: int | None, uids: Sequence[int]) -> Launch:
    """Through the frontend's public interface. `index` is None for a deserialized graph."""
    handle = device.handle

    def launch(addresses: list[Any], workspace: int, stream: int) -> None:
        if index is None:
            pygraph.execute(dict(zip(uids, addresses)), workspace, handle)
        else:
            pygraph.execute_plan_at_index(dict(zip(uids, addresses)), workspace, index, handle)

    return launch


def fast_cudnn_launch(device: Device, pygraph: Any, index: int | None, uids: Sequence[int]) -> Launch:
    """Through the frontend's private entry point, which costs the host far less, if it is as we know it."""
    try:
        native = pygraph._lowered_graph
        execute = native._execute_with_raw_ptrs
        native._prepare_variant_pack_template()
        slots = list(native._get_variant_pack_uids_sorted())
        native_index = -1 if index is None else int(pygraph.plans[index].cpp_index)
        known = re.findall(r"(\w+):", execute.__doc__)[:5] == _PRIVATE_PARAMETERS and slots == list(uids)
    except (AttributeError, TypeError):
        known = False
    if not known or os.environ.get("FE_TUNER_PUBLIC_FRONTEND") == "1":
        return cudnn_launch(device, pygraph, index, uids)
    array = (ctypes.c_uint64 * len(uids))()
    start, count, handle = ctypes.addressof(array), len(uids), device.handle.backend_handle

    def private_launch(addresses: list[Any], workspace: int, stream: int) -> None:
        array[:] = addresses
        execute(start, count, workspace, handle, native_index)

    return private_launch


@functools.lru_cache(maxsize=64)
def compile_cubin(source: str, capability: str) -> bytes:
    """Needs no GPU."""
    nvrtc = loader.cupy().cuda.nvrtc
    program = nvrtc.createProgram(source, "fe_tuner.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch=sm_{capability.replace('.', '')}"])
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


@functools.cache  # never unloaded, since a captured CUDA graph may still use it
def _function(device: Device, cubin: bytes, name: str) -> int:
    driver = device.cupy.cuda.driver
    return driver.moduleGetFunction(driver.moduleLoadData(cubin), name)


def kernel_launch(device: Device, graph: Computation, kernel: Kernel, cubin: bytes = b"") -> Launch:
    function = _function(device, cubin or compile_cubin(kernel.source, device.platform.gpu.capability), kernel.name)
    names = [tensor.name for tensor in graph.inputs + graph.outputs]
    array = (ctypes.c_uint64 * len(names))()
    parameters = (ctypes.c_uint64 * len(kernel.operands))(
        *(ctypes.addressof(array) + 8 * names.index(name) for name in kernel.operands)
    )
    launch_kernel = device.cupy.cuda.driver.launchKernel

    def launch(addresses: list[Any], workspace: int, stream: int) -> None:
        array[:] = addresses
        launch_kernel(function, kernel.blocks, 1, 1, kernel.threads, 1, 1, 0, stream, ctypes.addressof(parameters), 0)

    return launch
