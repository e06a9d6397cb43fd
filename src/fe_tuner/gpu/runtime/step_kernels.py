"""Launches the kernels that are steps of a Program."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

from ...ops.kernel import Kernel
from ..system import driver, loader
from ..system.device import Device
from .compiler import kernel_function

# Takes the addresses of a step's operands, then the workspace's address and the stream.
Launch = Callable[[Any, int, int], None]

_FIRST_DRIVER_TO_CAPTURE_EARLY_STARTS = 12030


def address_array(count: int) -> tuple[Any, Callable[..., None]]:
    """An array, and a quick way to fill it: fill(array, 0, *addresses)."""
    return (ctypes.c_uint64 * count)(), struct.Struct(f"{count}Q").pack_into


def kernel_launch(device: Device, kernel: Kernel, cubin: bytes) -> Launch:
    """Launches through the driver itself, since CuPy cannot give a launch attributes."""
    cuda, count = loader.bindings(), len(kernel.operands)
    function = cuda.CUfunction(kernel_function(device, kernel, cubin))
    array, fill = address_array(count)
    parameters = (ctypes.c_uint64 * count)(*(ctypes.addressof(array) + 8 * position for position in range(count)))
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = kernel.blocks, kernel.threads, kernel.shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    if kernel.shared_bytes:  # over 48 KiB must be asked for; if that is refused, the launch fails
        most = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        cuda.cuFuncSetAttribute(function, most, kernel.shared_bytes)
    can_start_early = float(device.platform.gpu.capability) >= 9
    if kernel.may_start_early and can_start_early and driver.driver_version() >= _FIRST_DRIVER_TO_CAPTURE_EARLY_STARTS:
        early = cuda.CUlaunchAttribute()
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1

    def launch(addresses: Any, workspace: int, stream: int) -> None:
        fill(array, 0, *addresses)
        config.hStream = stream
        [status] = cuda.cuLaunchKernelEx(config, function, ctypes.addressof(parameters), 0)
        if status:
            raise RuntimeError(f"launching the kernel {kernel.name} failed with {status.name}")

    return launch
