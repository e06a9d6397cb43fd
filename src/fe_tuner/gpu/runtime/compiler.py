"""Compiles and loads the kernels that are steps of a Program."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from ...ops.kernel import Kernel
from ..system import loader
from ..system.device import Device

_MOST_THREADS = 16

handed_over: dict[tuple[str, str], bytes] = {}  # what other processes have compiled, until it is first asked for
_under_way: dict[tuple[str, str], Future[bytes]] = {}


def compile_cubin(source: str, capability: str) -> bytes:
    """Compile CUDA source with NVRTC, which needs no GPU."""
    future = _under_way.pop((source, capability), None)
    return future.result() if future and not future.cancel() else _compiled(source, capability)


@functools.lru_cache(maxsize=256)
def _compiled(source: str, capability: str) -> bytes:
    if cubin := handed_over.pop((source, capability), None):
        return cubin
    nvrtc = loader.cupy().cuda.nvrtc
    architecture = "90a" if capability == "9.0" else capability.replace(".", "")  # the a brings warpgroups' products
    options = [f"-arch=sm_{architecture}", "-std=c++17"]
    if nvrtc.getVersion() >= (12, 4):
        options.append("-minimal")  # leaves out built-ins that are slow to parse
    program = nvrtc.createProgram(source, "fe_tuner.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def compile_ahead(kernels: Iterable[Kernel], capability: str) -> None:
    """Start to compile kernels in threads, in the place of any that still wait. A failure shows when one is built."""
    for key in list(_under_way):
        if future := _under_way.pop(key, None):
            future.cancel()
    threads = ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
    for source in dict.fromkeys(kernel.source for kernel in kernels):
        _under_way[source, capability] = threads.submit(_compiled, source, capability)
    threads.shutdown(wait=False)


def kernel_function(device: Device, kernel: Kernel, cubin: bytes) -> int:
    return _function(device, cubin or compile_cubin(kernel.source, device.platform.gpu.capability), kernel.name)


@functools.cache  # never unloaded, since a captured CUDA graph may still use it
def _function(device: Device, cubin: bytes, name: str) -> int:
    driver = device.cupy.cuda.driver
    return driver.moduleGetFunction(driver.moduleLoadData(cubin), name)
