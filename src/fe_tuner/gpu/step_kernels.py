"""Launches the kernels that are steps of a Program."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

from ..ops.kernel import Kernel
from . import driver
from .compiler import kernel_function
from .device import Device

# Takes the addresses of a step's operands, then the workspace's address and the stream.
Launch = Callable[[Any, int, int], None]

_MAY_START_EARLY = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_FIRST_DRIVER_TO_CAPTURE_IT = 12030


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int64 * 8))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", ctypes.c_uint),
    )


def address_array(count: int) -> tuple[Any, Callable[..., None]]:
    """An array, and a quick way to fill it: fill(array, 0, *addresses)."""
    return (ctypes.c_uint64 * count)(), struct.Struct(f"{count}Q").pack_into


def kernel_launch(device: Device, kernel: Kernel, cubin: bytes) -> Launch:
    """Through the driver itself, since CuPy cannot give a launch attributes."""
    function, count = ctypes.c_void_p(kernel_function(device, kernel, cubin)), len(kernel.operands)
    array, fill = address_array(count)
    parameters = (ctypes.c_uint64 * count)(*(ctypes.addressof(array) + 8 * position for position in range(count)))
    early = (
        "await_previous_kernel();" in kernel.source
        and float(device.platform.gpu.capability) >= 9
        and driver.driver_version() >= _FIRST_DRIVER_TO_CAPTURE_IT
    )
    attribute = ctypes.pointer(_Attribute(_MAY_START_EARLY, 0, (1,)))
    config = _Config((kernel.blocks, 1, 1), (kernel.threads, 1, 1), 0, None, attribute, early)
    reference, launch_kernel = ctypes.byref(config), driver.library().cuLaunchKernelEx

    def launch(addresses: Any, workspace: int, stream: int) -> None:
        fill(array, 0, *addresses)
        config.stream = stream
        if status := launch_kernel(reference, function, parameters, None):
            raise RuntimeError(f"launching the kernel {kernel.name} failed with CUDA error {status}")

    return launch
