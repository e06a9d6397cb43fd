"""Launches the kernels that are steps of a Program."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..ops.kernel import Kernel
from . import driver
from .compiler import kernel_function
from .device import Device

# Takes the addresses of a step's operands, then the workspace's address and the stream.
Launch = Callable[[Any, int, int], None]

MAY_START_EARLY = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_FIRST_DRIVER_TO_CAPTURE_IT = 12030


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_ubyte * 64))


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


class Shape(NamedTuple):
    """All of a launch but its parameters and its stream."""

    function: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int = 0
    attributes: tuple[tuple[int, bytes], ...] = ()


def shaped_launch(shape: Shape, places: Sequence[int]) -> Callable[[int], None]:
    """Takes the stream. Through the driver itself, since CuPy cannot give a launch attributes.

    `places` are where the parameters will be, on the host.
    """
    listed = [_Attribute(name, 0, tuple(value)) for name, value in shape.attributes]
    attributes = (_Attribute * len(listed))(*listed)
    config = _Config(shape.grid, shape.block, shape.shared_bytes, None, attributes, len(attributes))
    reference, function = ctypes.byref(config), ctypes.c_void_p(shape.function)
    parameters, launch_kernel = (ctypes.c_uint64 * len(places))(*places), driver.library().cuLaunchKernelEx

    def send(stream: int) -> None:
        config.stream = stream
        if status := launch_kernel(reference, function, parameters, None):
            raise RuntimeError(f"launching a kernel failed with CUDA error {status}")

    return send


def kernel_launch(device: Device, kernel: Kernel, cubin: bytes) -> Launch:
    early = (
        "await_previous_kernel();" in kernel.source
        and float(device.platform.gpu.capability) >= 9
        and driver.driver_version() >= _FIRST_DRIVER_TO_CAPTURE_IT
    )
    sizes, attributes = ((kernel.blocks, 1, 1), (kernel.threads, 1, 1)), ((MAY_START_EARLY, b"\1"),) * early
    array, fill = address_array(len(kernel.operands))
    send = shaped_launch(
        Shape(kernel_function(device, kernel, cubin), *sizes, 0, attributes),
        [ctypes.addressof(array) + 8 * position for position in range(len(array))],
    )

    def launch(addresses: Any, workspace: int, stream: int) -> None:
        fill(array, 0, *addresses)
        send(stream)

    return launch
