"""Launches the kernels that are steps of a Program."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from ...ops.kernel import Kernel
from ..system import driver, loader
from ..system.device import Device
from .compiler import kernel_function

# Takes the addresses of a step's operands, then the workspace's address and the stream.
Launch = Callable[[Any, int, int], None]

_EARLY_START_DRIVER = 12030  # that can capture an early start


def address_array(count: int) -> tuple[Any, Callable[..., None]]:
    """An array, and a quick way to fill it: fill(array, 0, *addresses)."""
    return (ctypes.c_uint64 * count)(), struct.Struct(f"{count}Q").pack_into


def launch_config(sizes: Sequence[int], starts_early: bool, others: Sequence[tuple[Any, bytes]] = ()) -> Any:
    """`sizes` are the grid's, a block's and the shared memory's. `others` are more attributes, as raw bytes."""
    cuda, attributes = loader.bindings(), []
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ = sizes[:6]
    config.sharedMemBytes = sizes[6]
    if starts_early:
        others = [*others, (cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, b"\1")]
    for name, raw in others:
        attributes.append(cuda.CUlaunchAttribute())
        attributes[-1].id = name
        ctypes.memmove(attributes[-1].value.getPtr(), raw, len(raw))
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def kernel_launch(device: Device, kernel: Kernel, blob: bytes) -> Launch:
    """Launches through the driver itself, since CuPy cannot give a launch attributes."""
    cuda, (loaded, shared_bytes) = loader.bindings(), kernel_function(device, kernel, blob)
    function, count = cuda.CUfunction(loaded), len(kernel.operands)
    # Triton adds two pointers to scratch memory, which stay null. A parameter of 32 bits reads the start of its word.
    array = (ctypes.c_uint64 * (count + len(kernel.arguments) + 2))(*[0] * count, *kernel.arguments)
    parameters = (ctypes.c_uint64 * len(array))(
        *range(ctypes.addressof(array), ctypes.addressof(array) + 8 * len(array), 8)
    )
    _, fill = address_array(count)
    if shared_bytes:  # over 48 KiB must be asked for; if that is refused, the launch fails
        most = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        cuda.cuFuncSetAttribute(function, most, shared_bytes)
    can_start_early = float(device.platform.gpu.capability) >= 9 and driver.driver_version() >= _EARLY_START_DRIVER
    sizes = (kernel.blocks, 1, 1, kernel.threads, 1, 1, shared_bytes)
    config = launch_config(sizes, kernel.may_start_early and can_start_early)

    def launch(addresses: Any, workspace: int, stream: int) -> None:
        fill(array, 0, *addresses)
        config.hStream = stream
        [status] = cuda.cuLaunchKernelEx(config, function, ctypes.addressof(parameters), 0)
        if status:
            raise RuntimeError(f"launching the kernel {kernel.name} failed with {status.name}")

    return launch
