"""Asks NVIDIA's management library who else uses a GPU."""

import ctypes

from . import driver


def processes_on(number: int) -> int:
    """How many processes compute on a GPU. It is 0 where that cannot be known, since only a warning depends on it."""
    device, bus = ctypes.c_int(), ctypes.create_string_buffer(64)
    if number >= driver.gpu_count() or driver.library().cuDeviceGet(ctypes.byref(device), number):
        return 0
    driver.library().cuDeviceGetPCIBusId(bus, len(bus), device)  # NVML numbers GPUs in its own way
    try:
        import pynvml

        pynvml.nvmlInit()
        return len(pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByPciBusId(bus.value)))
    except Exception:  # noqa: BLE001  (its errors' classes need the import)
        return 0
