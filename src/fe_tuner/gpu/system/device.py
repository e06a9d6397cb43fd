"""One GPU: its identity, its CUDA context, and the cuDNN handle that all plans on it share."""

import contextlib
import ctypes
import os
import re
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

from ... import arguments
from ...errors import ArgumentError, SetupError
from ...hardware import Gpu, Platform
from . import contexts, driver, loader

_HALF_PRODUCT = (68, 0, 2, 2, 2, 2)  # cuBLAS's codes: sums and scales in float32, four float16 matrices

_devices: dict[int, "Device"] = {}
_opening = threading.Lock()


class Device:
    in_worker: ClassVar[bool] = False  # whether this process is one of our own

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.cupy, self.cudnn = loader.cupy(), loader.frontend()
        self.faults = (self.cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)  # what the frontend raises
        self.forked = False
        self.description: dict[str, Any] = {}  # what cuDNN's deviceless mode takes in the place of a handle
        self._cublas_handle: ctypes.c_void_p | None = None
        # cuDNN allows one thread at a time on a handle or a plan. Launches are short, and Python makes them one by one
        # anyway. One handle spares each new thread the stall of creating its own.
        self.lock = threading.RLock()
        self.tuning_lock = threading.Lock()  # two searches at once would spoil each other's timings
        self.current_context = self.cupy.cuda.driver.ctxGetCurrent

        runtime = self.cupy.cuda.runtime
        previous = self.current_context()
        if ordinal == 0:
            runtime.setDevice(ordinal)
        else:  # CuPy would remember the number, and go back to it when the thread has no context
            self.cupy.cuda.driver.ctxSetCurrent(driver.primary_context(ordinal))
        try:
            runtime.free(0)  # makes sure that the context exists
            self.context = self.current_context()
            self.handle = self.cudnn.Handle(create_handle(), ordinal, 0)
            self.stream = self.cupy.cuda.Stream(non_blocking=True)
            self.capture_stream = self.cupy.cuda.Stream(non_blocking=True)
            facts = runtime.getDeviceProperties(ordinal)
        finally:
            self._restore(previous)
        gpu = Gpu(facts["name"].decode(), f"{facts['major']}.{facts['minor']}", facts["multiProcessorCount"])
        self.platform = Platform(gpu, loader.software())
        # Of the runtime that the frontend and PyTorch share. CuPy has a copy of its own.
        self.forget_error = ctypes.CDLL(f"libcudart.so.{self.platform.software.cuda}").cudaGetLastError

    def _restore(self, context: int) -> None:
        if contexts.must_restore(context, self.ordinal, self.in_worker):
            self.cupy.cuda.driver.ctxSetCurrent(context)

    def start_cublas(self) -> None:
        """Start cuBLASLt in a thread. Many of cuDNN's plans run on it, and its first use takes 100 ms."""

        def first_use() -> None:
            cublas = ctypes.CDLL(f"libcublasLt.so.{self.platform.software.cuda}")
            handle, found, algorithms = ctypes.c_void_p(), ctypes.c_int(), (ctypes.c_int * 1)()
            with self.current():
                if not cublas.cublasLtCreate(ctypes.byref(handle)):
                    cublas.cublasLtMatmulAlgoGetIds(handle, *_HALF_PRODUCT, 1, algorithms, ctypes.byref(found))
                    self._cublas_handle = handle  # never destroyed, since that would wait for the GPU

        if self._cublas_handle is None:
            self._cublas_handle = ctypes.c_void_p()
            threading.Thread(target=first_use, name="fe_tuner cuBLASLt").start()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        if self.forked:
            raise driver.fork_error()
        previous = self.current_context()
        self.cupy.cuda.driver.ctxSetCurrent(self.context)
        try:
            yield
        finally:
            self._restore(previous)

    def wait(self) -> None:
        """Wait for all work on the GPU, whose context must be current."""
        with self.lock:  # which our captures hold, and CUDA refuses to wait during one
            self.cupy.cuda.runtime.deviceSynchronize()

    @contextlib.contextmanager
    def planning(self) -> Iterator[Any]:
        """Hold the handle for work other than a launch, on our own stream, since its last one may be gone."""
        with self.current(), self.lock:
            self.cudnn.set_stream(self.handle, self.stream.ptr)
            yield self.handle


def create_handle() -> int:
    """Create a cuDNN handle. The frontend's own way imports modules that take longer than all the rest."""
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL(loader.CUDNN).cudnnCreate(ctypes.byref(handle)):
        raise SetupError(f"cuDNN failed to start on this GPU (status {status}). Run: fe-tuner doctor")
    return handle.value or 0


def open_device(device: Any = None) -> Device:
    """The Device for an ordinal, "cuda:1", a device of CuPy's or PyTorch's, or with None the current one."""
    ordinal = _ordinal(device)
    if any(known.forked for known in _devices.values()):
        raise driver.fork_error()
    with _opening:
        if ordinal is None and _devices:
            ordinal = next(iter(_devices.values())).cupy.cuda.runtime.getDevice()
        if ordinal not in _devices:
            count = driver.gpu_count()
            driver.require_driver_for(loader.libraries().cuda, driver.driver_version())
            if ordinal is None:
                ordinal = loader.cupy().cuda.runtime.getDevice()
            if ordinal >= count:
                raise ArgumentError(f"device is {ordinal}, but only {count} GPU(s) are visible, numbered from 0")
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


def _ordinal(device: Any) -> int | None:
    if device is None or str(device) == "cuda":
        return None
    if match := re.fullmatch(r"(?:cuda:|<CUDA Device )(\d{1,9})>?", str(device)):
        return int(match[1])
    if not hasattr(device, "__index__"):
        raise ArgumentError(f"device must be a GPU's number, 'cuda:N', or a CuPy or PyTorch GPU device, not {device!r}")
    return arguments.integer("device", device, 0)


def _after_fork() -> None:
    for device in _devices.values():
        device.forked = True
        device.current_context = lambda: 0  # so every call goes through `current`, and gets the error


os.register_at_fork(after_in_child=_after_fork)
