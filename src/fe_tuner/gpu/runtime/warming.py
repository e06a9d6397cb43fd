"""Loads the kernels of many stored plans side by side.

Most of a start goes to loading kernels, and the frontend holds the GIL while it does. So threads first run each plan
through cuDNN's C interface, in a capture that is thrown away. Nothing that they build is served, so a plan that they
cannot read is only loaded later.
"""

import ctypes
import functools
import os
import re
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from ..system import loader
from ..system.device import Device, create_handle
from .executor import pretend_addresses

_THREADS = 4  # more only queue for the driver's locks
_FEWEST_PLANS = 8  # to be worth a handle for each thread
_MOST_OPERANDS = 8

# From cudnn_graph.h: descriptors, then each attribute with its type.
_PLAN, _VARIANT_PACK = 5, 16
_HANDLE, _JSON, _UIDS, _ADDRESSES, _WORKSPACE = (400, 0), (405, 24), (1000, 3), (1001, 6), (1003, 6)
# A serialized plan is UBJSON. This is the key of cuDNN's own text, and that text's length.
_BACKEND_TEXT = re.compile(rb"cudnn_backend_dataS(?:I(.{2})|l(.{4}))", re.DOTALL)

_lock = threading.Lock()


def backend_text(blob: bytes) -> bytes | None:
    """cuDNN's own JSON in a serialized plan. None if it is not as expected, or if it was compiled at run time."""
    found = _BACKEND_TEXT.search(blob)
    if not found or b"RUNTIME_COMPILATION" in blob:
        return None
    length = int.from_bytes(found[1] or found[2], "big")
    text = blob[found.end() : found.end() + length]
    return text if len(text) == length and text[:1] + text.rstrip(b"\0")[-1:] == b"{}" else None


def load_kernels(device: Device, plans: Iterable[tuple[bytes, int]]) -> None:
    """Load the kernels of serialized plans, each given with the number of its operands."""
    waiting = deque((text, count) for blob, count in plans if count <= _MOST_OPERANDS and (text := backend_text(blob)))
    if len(waiting) >= _FEWEST_PLANS and os.environ.get("FE_TUNER_PARALLEL_LOAD") != "0":
        with _lock:
            threads = [threading.Thread(target=_work, args=(device, lane, waiting)) for lane in range(_THREADS)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()


@functools.cache  # never destroyed, since that would wait for the GPU
def _lane(device: Device, number: int) -> tuple[ctypes.c_void_p, Any]:
    handle, stream = ctypes.c_void_p(create_handle()), device.cupy.cuda.Stream(non_blocking=True)
    ctypes.CDLL(loader.CUDNN).cudnnSetStream(handle, ctypes.c_void_p(stream.ptr))
    return handle, stream


def _work(device: Device, lane: int, waiting: deque[tuple[bytes, int]]) -> None:
    runtime, cudnn = device.cupy.cuda.runtime, ctypes.CDLL(loader.CUDNN)
    with device.current():
        try:
            handle, stream = _lane(device, lane)
            while True:
                text, count = waiting.popleft()
                workspace, *addresses = pretend_addresses(count + 1)
                plan = _descriptor(cudnn, _PLAN, {_HANDLE: [handle.value or 0], _JSON: text})
                pack = _descriptor(
                    cudnn, _VARIANT_PACK, {_UIDS: range(1, count + 1), _ADDRESSES: addresses, _WORKSPACE: [workspace]}
                )
                runtime.streamBeginCapture(stream.ptr, runtime.streamCaptureModeRelaxed)
                cudnn.cudnnBackendExecute(handle, plan, pack)  # refuses descriptors that did not finalize
                runtime.graphDestroy(runtime.streamEndCapture(stream.ptr))
                for descriptor in (pack, plan):
                    cudnn.cudnnBackendDestroyDescriptor(descriptor)
        except Exception:  # noqa: BLE001  (all are taken, or this thread cannot help, and they are loaded later)
            return


def _descriptor(cudnn: Any, kind: int, attributes: dict[tuple[int, int], Any]) -> ctypes.c_void_p:
    descriptor = ctypes.c_void_p()
    cudnn.cudnnBackendCreateDescriptor(kind, ctypes.byref(descriptor))
    for (name, data_type), values in attributes.items():
        is_text = isinstance(values, bytes)
        array = ctypes.create_string_buffer(values) if is_text else (ctypes.c_int64 * len(values))(*values)
        cudnn.cudnnBackendSetAttribute(descriptor, name, data_type, ctypes.c_int64(len(array)), array)
    cudnn.cudnnBackendFinalize(descriptor)
    return descriptor
