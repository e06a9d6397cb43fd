"""Compiles and loads the kernels that are steps of a Program."""

import functools
import os
import struct
from collections.abc import Container, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from ...ops.kernel import Kernel
from ..system import loader
from ..system.device import Device
from . import kernel_cache
from .triton_compiler import compile_triton

_MOST_THREADS = 16
_SHARED_BYTES = struct.Struct("<I")  # what a Triton kernel's blob starts with

handed_over: dict[tuple[str, str], bytes] = {}  # what other processes have compiled, until it is first asked for
_under_way: dict[tuple[str, str], Future[bytes]] = {}


def compile_kernel(kernel: Kernel, capability: str) -> bytes:
    """The kernel's blob. It needs no GPU."""
    future = _under_way.pop((kernel.source, capability), None)
    return future.result() if future and not future.cancel() else _compiled(kernel.language, kernel.source, capability)


@functools.lru_cache(maxsize=256)
def _compiled(language: str, source: str, capability: str) -> bytes:
    if blob := handed_over.pop((source, capability), None):
        return blob
    if language == "cuda":
        return compile_cubin(source, capability)
    if not (blob := kernel_cache.read(source, capability)):
        cubin, shared_bytes = compile_triton(source, capability)
        kernel_cache.write(source, capability, blob := _SHARED_BYTES.pack(shared_bytes) + cubin)
    return blob


def compile_cubin(source: str, capability: str) -> bytes:
    """Compile CUDA source with NVRTC."""
    nvrtc = loader.cupy().cuda.nvrtc
    options = [f"-arch=sm_{architecture(capability, nvrtc.getSupportedArchs())}", "-std=c++17"]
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


def architecture(capability: str, supported: Container[int]) -> str:
    """What to compile for. A GPU that the compiler does not know runs the first code of its major version."""
    own = int(capability.replace(".", ""))
    found = next((each for each in (own, own // 10 * 10) if each in supported), own)
    return "90a" if found == 90 else str(found)  # the a brings warpgroups' products


def compile_ahead(kernels: Iterable[Kernel], capability: str) -> None:
    """Start to compile kernels in threads, in the place of any that still wait. A failure shows when one is built."""
    for key in list(_under_way):
        if future := _under_way.pop(key, None):
            future.cancel()
    threads = ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
    for language, source in dict.fromkeys((kernel.language, kernel.source) for kernel in kernels):
        _under_way[source, capability] = threads.submit(_compiled, language, source, capability)
    threads.shutdown(wait=False)


def kernel_function(device: Device, kernel: Kernel, blob: bytes) -> tuple[int, int]:
    """The loaded kernel, and its bytes of dynamic shared memory. With no blob, it is compiled."""
    blob = blob or compile_kernel(kernel, device.platform.gpu.capability)
    if kernel.language == "cuda":
        return _function(device, blob, kernel.name), kernel.shared_bytes
    return _function(device, blob[_SHARED_BYTES.size :], kernel.name), _SHARED_BYTES.unpack_from(blob)[0]


@functools.cache  # never unloaded, since a captured CUDA graph may still use it
def _function(device: Device, cubin: bytes, name: str) -> int:
    driver = device.cupy.cuda.driver
    return driver.moduleGetFunction(driver.moduleLoadData(cubin), name)
