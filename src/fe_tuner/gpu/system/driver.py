"""Asks NVIDIA's driver whether there is a GPU to use, without importing CuPy."""

import ctypes
import functools
import os

from ...errors import SetupError

_NO_DEVICE, _NOT_INITIALIZED, _STUB = 100, 3, 34
_OLDEST_DRIVER = {12: 525, 13: 580}
_REPLAY = "To see fe_tuner work with no GPU, run: fe-tuner tune --replay"


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SetupError(
            f"no usable GPU: NVIDIA's driver is not installed ({error}). Install it, or start the container "
            f"with --gpus all. {_REPLAY}"
        ) from None


def _failure(status: int) -> SetupError:
    if status == _STUB:
        return SetupError(
            "no usable GPU: libcuda.so.1 is the CUDA toolkit's stub, not the driver. "
            "Take the stubs folder off LD_LIBRARY_PATH"
        )
    return SetupError(f"no usable GPU: the driver failed to start (CUDA error {status}). Check nvidia-smi")


def driver_version() -> int:
    """The newest CUDA that the driver supports, such as 12080 for 12.8."""
    version = ctypes.c_int()
    if status := library().cuDriverGetVersion(ctypes.byref(version)):
        raise _failure(status)
    return version.value


def require_driver_for(cuda: int, version: int) -> None:
    if version // 1000 < cuda:
        other = ", or install fe_tuner's cu12 extra in a new environment" if version // 1000 == 12 else ""
        raise SetupError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and cuDNN needs CUDA {cuda}. "
            f"Upgrade the driver to {_OLDEST_DRIVER.get(cuda, 'a newer release')} or later{other}"
        )


def gpu_count() -> int:
    driver, count = library(), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status == _NOT_INITIALIZED:
        raise fork_error()
    if status == _NO_DEVICE or (status == 0 and count.value == 0):
        raise SetupError(f"no usable GPU: the driver sees none. Check CUDA_VISIBLE_DEVICES and nvidia-smi. {_REPLAY}")
    if status:
        raise _failure(status)
    return count.value


def primary_context(number: int) -> int:
    """The context that CUDA's runtimes share on a GPU. It is made if need be, and never released."""
    driver, device, context = library(), ctypes.c_int(), ctypes.c_void_p()
    status = driver.cuDeviceGet(ctypes.byref(device), number)
    status = status or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    if status:
        raise SetupError(f"GPU {number} gives no CUDA context (CUDA error {status}). Check nvidia-smi")
    return context.value or 0


def fork_error() -> SetupError:
    return SetupError(
        "CUDA cannot be used in a process that was forked after its parent used it. Load plans after the fork "
        "(in each worker's start-up), or start workers with the 'spawn' method"
    )


def launches_block() -> bool:
    """Whether each launch waits for its kernel, which puts the host's time into every timing."""
    return os.environ.get("CUDA_LAUNCH_BLOCKING", "0").strip() not in ("", "0")
