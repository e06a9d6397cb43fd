"""The array libraries whose memory and streams a plan runs on."""

import contextlib
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..errors import ArgumentError
from ..ops.tensor import Tensor
from . import loader


class View(NamedTuple):
    """What an array says of itself."""

    shape: tuple[int, ...]
    strides: tuple[float, ...]  # in elements
    dtype: str
    device: int  # -1 if it is not on a GPU
    needs_grad: bool = False


class Library(ABC):
    name: str
    array_type: type

    @abstractmethod
    def facts(self, array: Any) -> tuple[Hashable, int]:
        """All that decides whether the array fits, as cheaply as can be, and its address."""

    @abstractmethod
    def view(self, array: Any) -> View: ...

    @abstractmethod
    def ordinal(self, array: Any) -> int: ...

    @abstractmethod
    def empty(self, tensor: Tensor, ordinal: int) -> tuple[Any, int]:
        """A new array and its address."""

    @abstractmethod
    def scratch(self, nbytes: int, ordinal: int) -> tuple[Any, int]:
        """Memory and its address. Once it is dropped, the allocator reuses it in stream order."""

    @abstractmethod
    def current_stream(self, ordinal: int) -> int: ...

    @abstractmethod
    def using_stream(self, stream: Any, ordinal: int) -> contextlib.AbstractContextManager[Any]: ...

    # Whether the allocator itself keeps what a captured CUDA graph uses from being handed out again.
    follows_capture = False

    def keep(self, array: Any) -> Any:
        """A reference that keeps the array's present memory alive."""
        return array


class _Torch(Library):
    name = "a PyTorch tensor"
    follows_capture = True

    def __init__(self, torch: Any) -> None:
        self._torch, self.array_type = torch, torch.Tensor
        self._grad_enabled, self._empty_strided = torch.is_grad_enabled, torch.empty_strided
        self._dtype = functools.cache(lambda name: getattr(torch, name))
        self._device = functools.cache(lambda ordinal: torch.device("cuda", ordinal))
        # The raw call, which Triton and Inductor use too, spares making a Stream object.
        self._stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
        )

    def facts(self, array: Any) -> tuple[Hashable, int]:
        needs_grad = array.requires_grad and self._grad_enabled()
        return (
            array.shape,
            array.stride(),
            array.dtype,
            array.is_cuda,
            array.get_device(),
            needs_grad,
        ), array.data_ptr()

    def view(self, array: Any) -> View:
        dense = array.layout == self._torch.strided and not array.is_nested
        dtype = str(array.dtype).removeprefix("torch.") if dense else f"{array.dtype} in a sparse or nested tensor"
        shape, strides = (tuple(array.shape), array.stride()) if dense else ((), ())
        return View(shape, strides, dtype, self.ordinal(array), array.requires_grad and self._grad_enabled())

    def ordinal(self, array: Any) -> int:
        return array.get_device() if array.is_cuda else -1

    def empty(self, tensor: Tensor, ordinal: int) -> tuple[Any, int]:
        dtype, device = self._dtype(tensor.dtype), self._device(ordinal)
        array = self._empty_strided(tensor.shape, tensor.strides, dtype=dtype, device=device)
        return array, array.data_ptr()

    def scratch(self, nbytes: int, ordinal: int) -> tuple[Any, int]:
        array = self._empty_strided((nbytes,), (1,), dtype=self._torch.uint8, device=self._device(ordinal))
        return array, array.data_ptr()

    def current_stream(self, ordinal: int) -> int:
        return self._stream(ordinal)

    def using_stream(self, stream: Any, ordinal: int) -> contextlib.AbstractContextManager[Any]:
        cuda = self._torch.cuda
        if not isinstance(stream, cuda.Stream):
            address = _stream_address(stream)
            stream = cuda.ExternalStream(address, ordinal) if address > 1 else cuda.default_stream(ordinal)
        _require_stream_on(stream.device.index, ordinal)
        return cuda.stream(stream)

    def keep(self, array: Any) -> Any:
        return array.detach()  # `tensor.data = ...` would otherwise free the bound memory


class _CuPy(Library):
    name = "a CuPy array"

    def __init__(self, cupy: Any) -> None:
        self._cupy, self.array_type = cupy, cupy.ndarray
        self._alloc, self._stream = cupy.cuda.alloc, cupy.cuda.get_current_stream

    def facts(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data
        return (array.shape, array.strides, array.dtype, memory.device_id), memory.ptr

    def view(self, array: Any) -> View:
        strides = tuple(s // array.itemsize if s % array.itemsize == 0 else s / array.itemsize for s in array.strides)
        return View(array.shape, strides, str(array.dtype), self.ordinal(array))

    def ordinal(self, array: Any) -> int:
        return array.data.device_id

    def empty(self, tensor: Tensor, ordinal: int) -> tuple[Any, int]:
        nbytes, dtype, strides = _cupy_layout(tensor)
        memory = self._alloc(nbytes)
        return self.array_type(tensor.shape, dtype, memory, strides), memory.ptr

    def scratch(self, nbytes: int, ordinal: int) -> tuple[Any, int]:
        memory = self._alloc(nbytes)
        return memory, memory.ptr

    def current_stream(self, ordinal: int) -> int:
        return self._stream(ordinal).ptr

    def using_stream(self, stream: Any, ordinal: int) -> contextlib.AbstractContextManager[Any]:
        if not isinstance(stream, self._cupy.cuda.Stream):
            return self._cupy.cuda.Stream.from_external(_ForeignStream(_stream_address(stream)))
        _require_stream_on(stream.device_id, ordinal)
        return stream


@functools.lru_cache(maxsize=4096)
def _cupy_layout(tensor: Tensor) -> tuple[int, Any, tuple[int, ...]]:
    import numpy

    if tensor.dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the name; slow, so only when it is needed)
    return tensor.nbytes, numpy.dtype(tensor.dtype), tuple(stride * tensor.itemsize for stride in tensor.strides)


class _ForeignStream(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


def _stream_address(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    address = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(address) is not int or address < 0:
        raise ArgumentError(f"stream must be a CuPy or PyTorch stream, or a stream's address, not {stream!r}")
    return address


def _require_stream_on(stream_device: int, ordinal: int) -> None:
    if stream_device not in (-1, ordinal):
        raise ArgumentError(f"stream belongs to GPU {stream_device}, but the inputs are on GPU {ordinal}")


LIBRARIES: dict[type, Library] = {}  # by the exact type of array


@functools.cache
def cupy_library() -> Library:
    return _CuPy(loader.cupy())


@functools.cache
def _torch_library() -> Library:
    return _Torch(sys.modules["torch"])


def library_of(array: Any) -> Library | None:
    if type(array) not in LIBRARIES:
        for library in (cupy_library(), *([_torch_library()] if "torch" in sys.modules else [])):
            if isinstance(array, library.array_type):
                LIBRARIES[type(array)] = library
    return LIBRARIES.get(type(array))


def native(name: str, array: Any) -> tuple[Library, Any]:
    """The array as one of a known library's. Any other DLPack array is viewed through CuPy, with no copy."""
    if library := library_of(array):
        return library, array
    if not hasattr(array, "__dlpack_device__"):
        raise ArgumentError(
            f"{name} must be a CuPy array, a PyTorch tensor or a DLPack array, not {type(array).__name__}"
        )
    if array.__dlpack_device__()[0] not in (2, 13):  # CUDA memory, plain or managed
        raise ArgumentError(f"{name} is not on a GPU: it is a {type(array).__name__} in host memory")
    if "bfloat16" in str(getattr(array, "dtype", "")):
        import ml_dtypes  # noqa: F401
    return cupy_library(), loader.cupy().from_dlpack(array)


ALIGNMENT = 16


def checked_address(library: Library, array: Any, tensor: Tensor, ordinal: int, name: str = "") -> int:
    """The array's address, if a plan would read it as its owner means it."""
    name = name or tensor.name
    if not isinstance(array, library.array_type):
        raise ArgumentError(f"{name} must be {library.name}, like the first input, not {type(array).__name__}")
    view = library.view(array)
    if view.device != ordinal:
        where = f"on GPU {view.device}" if view.device >= 0 else "not on a GPU"
        raise ArgumentError(f"{name} is {where}, and the plan runs on GPU {ordinal}")
    if view.dtype != tensor.dtype:
        raise ArgumentError(f"{name} has dtype {view.dtype}, and the plan takes {tensor.dtype}")
    if view.shape != tensor.shape:
        raise ArgumentError(f"{name} has shape {view.shape}, and the plan takes {tensor.shape}")
    if not tensor.has_strides(view.strides):
        raise ArgumentError(
            f"{name} has strides {view.strides}, in elements, and the plan takes {tensor.strides}: "
            "give it the graph's layout, or tune the graph in its layout"
        )
    if view.needs_grad:
        raise ArgumentError(f"{name} requires grad, and a plan records none: use torch.no_grad() or {name}.detach()")
    address = library.facts(array)[1]
    if address % ALIGNMENT or not address:
        raise ArgumentError(f"{name} starts at address {address:#x}, and must be aligned to {ALIGNMENT} bytes: copy it")
    return address
