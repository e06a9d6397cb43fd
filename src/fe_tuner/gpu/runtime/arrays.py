"""The array libraries whose memory and streams a plan runs on."""

import contextlib
import functools
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...ops.tensor import Tensor, is_fp8
from ..system import contexts, loader, torch_private
from ..system.device import Device
from .checks import View, aligned, require_fit

# What `facts` and `address` raise for anything but the library's own arrays, or for one with no memory.
NOT_AN_ARRAY = (AttributeError, TypeError, RuntimeError)


class Library(ABC):
    name: str
    array_type: type
    # Whether the allocator itself keeps what a captured CUDA graph uses from being handed out again.
    follows_capture = False

    # These are the library's own functions where it has one, which spares a Python call.
    facts: Callable[[Any], Hashable]  # all that decides whether an array fits
    address: Callable[[Any], int]
    scratch_address: Callable[[Any], int]
    current_stream: Callable[[int], int]

    @abstractmethod
    def view(self, array: Any) -> View: ...

    @abstractmethod
    def ordinal(self, array: Any) -> int: ...

    @abstractmethod
    def maker(self, tensor: Tensor) -> Callable[[], Any]:
        """A function that allocates such a tensor, on the current device."""

    @abstractmethod
    def scratch(self, nbytes: int) -> Any:
        """Memory that the allocator reuses, in stream order, once it is dropped."""

    @abstractmethod
    def _stream_context(self, stream: Any, ordinal: int) -> contextlib.AbstractContextManager[Any]: ...

    def is_elsewhere(self, ordinal: int) -> bool:
        """Whether it would allocate on another GPU, even while this one's context is current. Never for GPU 0."""
        return False

    def _device_context(self, ordinal: int) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def working_on(self, device: Device, stream: Any = None) -> Iterator[None]:
        """Make the device current, for CUDA and for this library, and the stream too if one is given."""
        # The library's own switch comes first, since it must see the context that it will go back to.
        with self._device_context(device.ordinal), device.current():
            if stream is None:
                yield
            else:
                with self._stream_context(stream, device.ordinal):
                    yield

    def dtype_for(self, tensor: Tensor) -> str:
        return tensor.dtype

    def keep(self, array: Any) -> Any:
        """A reference that keeps the array's present memory alive."""
        return array


class _Torch(Library):
    name = "a PyTorch tensor"
    follows_capture = True

    def __init__(self, torch: Any) -> None:
        self._torch, self.array_type = torch, torch.Tensor
        self.address = self.scratch_address = torch.Tensor.data_ptr
        grad_enabled = torch.is_grad_enabled
        self.facts = lambda a: (a.shape, a.stride(), a.dtype, a.device, a.requires_grad and grad_enabled())
        if private := torch_private.shortcuts():
            self.current_stream, self.empty = private.current_stream, private.empty
        else:
            self.current_stream = lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
            self.empty = lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    def view(self, array: Any) -> View:
        dense = array.layout == self._torch.strided and not array.is_nested
        dtype = str(array.dtype).removeprefix("torch.") if dense else f"{array.dtype} in a sparse or nested tensor"
        shape, strides = (tuple(array.shape), array.stride()) if dense else ((), ())
        return View(shape, strides, dtype, self.ordinal(array), array.requires_grad and self._torch.is_grad_enabled())

    def ordinal(self, array: Any) -> int:
        return array.get_device() if array.is_cuda else -1

    def maker(self, tensor: Tensor) -> Callable[[], Any]:
        return functools.partial(self.empty, tensor.shape, tensor.strides, getattr(self._torch, tensor.dtype))

    def scratch(self, nbytes: int) -> Any:
        return self.empty((nbytes,), (1,), self._torch.uint8)

    def is_elsewhere(self, ordinal: int) -> bool:
        return contexts.torch_is_elsewhere(self._torch.cuda.current_device, ordinal)

    def _device_context(self, ordinal: int) -> contextlib.AbstractContextManager[Any]:
        return self._torch.cuda.device(ordinal) if self.is_elsewhere(ordinal) else contextlib.nullcontext()

    def _stream_context(self, stream: Any, ordinal: int) -> contextlib.AbstractContextManager[Any]:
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
        self._cupy, self.array_type, self._alloc = cupy, cupy.ndarray, cupy.cuda.alloc
        self.facts = operator.attrgetter("shape", "strides", "dtype", "data.device_id")
        self.address, self.scratch_address = operator.attrgetter("data.ptr"), operator.attrgetter("ptr")
        stream_of = cupy.cuda.get_current_stream
        self.current_stream = lambda ordinal: stream_of(ordinal).ptr

    def view(self, array: Any) -> View:
        strides = tuple(s // array.itemsize if s % array.itemsize == 0 else s / array.itemsize for s in array.strides)
        return View(array.shape, strides, str(array.dtype), self.ordinal(array))

    def ordinal(self, array: Any) -> int:
        return array.data.device_id

    @functools.lru_cache(maxsize=4096)  # noqa: B019  (there is one of these, for the life of the process)
    def maker(self, tensor: Tensor) -> Callable[[], Any]:
        if tensor.dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  (teaches NumPy the name; slow, so only when it is needed)
        array, alloc, shape, nbytes = self.array_type, self._alloc, tensor.shape, tensor.nbytes
        dtype = self._cupy.dtype(self.dtype_for(tensor))
        strides = tuple(stride * tensor.itemsize for stride in tensor.strides)
        return lambda: array(shape, dtype, alloc(nbytes), strides)

    def dtype_for(self, tensor: Tensor) -> str:
        return "uint8" if is_fp8(tensor.dtype) else tensor.dtype  # CuPy has no FP8

    def scratch(self, nbytes: int) -> Any:
        return self._alloc(nbytes)

    def _stream_context(self, stream: Any, ordinal: int) -> contextlib.AbstractContextManager[Any]:
        if not isinstance(stream, self._cupy.cuda.Stream):
            return self._cupy.cuda.Stream.from_external(_ForeignStream(_stream_address(stream)))
        _require_stream_on(stream.device_id, ordinal)
        return stream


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
def torch_library() -> _Torch:
    return _Torch(sys.modules["torch"])


def library_of(array: Any) -> Library | None:
    if type(array) not in LIBRARIES:
        for library in (cupy_library(), *([torch_library()] if "torch" in sys.modules else [])):
            if isinstance(array, library.array_type):
                LIBRARIES[type(array)] = library
    return LIBRARIES.get(type(array))


def on_gpu(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] not in (1, 3)  # host memory, pinned too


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


def checked_address(library: Library, array: Any, tensor: Tensor, ordinal: int, name: str = "") -> int:
    """The array's address. Raises ArgumentError unless the array fits the tensor."""
    name = name or tensor.name
    if not isinstance(array, library.array_type):
        raise ArgumentError(f"{name} must be {library.name}, like the first input, not {type(array).__name__}")
    require_fit(name, library.view(array), tensor, library.dtype_for(tensor), ordinal)
    return aligned(name, library.address(array))
