"""A graph's tensors on the GPU, as raw bytes, so that no dtype needs CuPy's support."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...ops import Graph
from ...ops.kernel import dtype_code
from ...ops.tensor import ALIGNMENT, Tensor
from ...search.options import Restrictions
from ..runtime.planner import GraphPlanner
from ..system import loader
from ..system.device import open_device
from . import kernels
from .kernels import GUARD_BYTES, GUARD_PATTERN, MAX_TERMS
from .slices import changed_gaps, fill_gaps

_OUT_OF_RANGE = -(2**56)  # makes any sum of offsets negative
_NAN_BYTE = 0xFF  # repeated, it is a NaN in every floating-point format


class Guarded:
    """A buffer between two guard bands."""

    def __init__(self, nbytes: int, lead: int = 0) -> None:
        self._cuda = loader.cupy().cuda
        self._block = self._cuda.alloc(lead + nbytes + 2 * GUARD_BYTES) + lead
        self.nbytes, self.ptr = nbytes, self._block.ptr + GUARD_BYTES

    def poison(self) -> None:
        """Fill it with NaN, and draw the guard bands."""
        self._cuda.runtime.memsetAsync(self.ptr, _NAN_BYTE, self.nbytes, self._cuda.get_current_stream().ptr)
        self._fill_guards(GUARD_PATTERN)

    def _fill_guards(self, byte: int) -> None:
        for start in (self._block.ptr, self.ptr + self.nbytes):
            self._cuda.runtime.memsetAsync(start, byte, GUARD_BYTES, self._cuda.get_current_stream().ptr)

    def scan(self, tensor: Tensor | None, counts: int) -> None:
        """Add the changed guard bytes and the tensor's bad elements to two counters on the GPU."""
        dtype, count = (dtype_code(tensor.dtype), tensor.span) if tensor else (0, 0)
        masked_rows = int(tensor is not None and tensor.role == "statistics")  # may be -inf
        kernels.launch("scan", max(count, GUARD_BYTES), self.ptr, self.nbytes, dtype, count, masked_rows, counts)

    def spoil_gaps(self) -> None:
        """Put NaN all round an input, so that a plan fails if its result depends on what lies there."""
        self._fill_guards(_NAN_BYTE)

    def written_gaps(self) -> int:
        """How many elements in an output's gaps have changed since `poison`."""
        return 0


class GuardedSlice(Guarded):
    """The buffer of a slice, which is no better aligned than a call's slice must be. Its gaps are guard bands too."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.nbytes, lead=ALIGNMENT)
        xp = loader.cupy()
        self._slice = xp, xp.ndarray((tensor.span,), f"u{tensor.itemsize}", self._block + GUARD_BYTES), tensor

    def poison(self) -> None:
        super().poison()
        fill_gaps(*self._slice, GUARD_PATTERN)  # which is finite, so that `scan` counts only the slice's own elements

    def spoil_gaps(self) -> None:
        super().spoil_gaps()
        fill_gaps(*self._slice, _NAN_BYTE)

    def written_gaps(self) -> int:
        return changed_gaps(*self._slice)


class GpuMemory:
    """A buffer for each tensor. `given` has the addresses of the user's own inputs, which are never written."""

    def __init__(self, tensors: tuple[Tensor, ...], given: Mapping[str, Any] | None = None) -> None:
        self.xp = loader.cupy()
        self.given = dict(given or {})
        self.buffers = {
            tensor.name: GuardedSlice(tensor) if tensor.is_slice else Guarded(tensor.nbytes)
            for tensor in tensors
            if tensor.name not in self.given
        }
        self._by_name = self.given | {name: buffer.ptr for name, buffer in self.buffers.items()}
        self.addresses = [self._by_name[tensor.name] for tensor in tensors]

    def randomize(self, tensor: Tensor, mean: float = 0.0, deviation: float = 1.0) -> None:
        if tensor.name not in self.given:
            address, seed = self._by_name[tensor.name], zlib.crc32(tensor.name.encode()) >> 12
            settings = (seed, float(mean), float(deviation))
            kernels.launch("randomize", tensor.span, address, dtype_code(tensor.dtype), tensor.span, *settings)
            if tensor.name in self.buffers:
                self.buffers[tensor.name].spoil_gaps()

    def dropout_mask(self, dumping: Graph) -> Tensor:
        kept = dumping.outputs[-1]
        if kept.name not in self.buffers:
            inputs = {t.name: self._by_name[t.name] for t in dumping.inputs if t.name in self._by_name}
            other = GpuMemory(dumping.inputs + dumping.outputs, inputs)
            _run_first_guess(dumping, other.addresses)
            self.buffers[kept.name] = other.buffers[kept.name]
            self._by_name[kept.name] = other.buffers[kept.name].ptr
        return kept

    def read(self, tensor: Tensor, *indices: Any) -> Any:
        shape, table = offset_table(tensor, indices)
        values = self.xp.empty(shape, dtype=np.float64)
        self._move("gather", tensor, table, len(shape), values)
        return values

    def write(self, tensor: Tensor, values: Any, *indices: Any) -> None:
        if tensor.name not in self.given:
            shape, table = offset_table(tensor, indices)
            self._move("scatter", tensor, table, len(shape), self.xp.ascontiguousarray(values).reshape(shape))

    def _move(self, kernel: str, tensor: Tensor, table: Any, rank: int, values: Any) -> None:
        address, dtype = self._by_name[tensor.name], dtype_code(tensor.dtype)
        kernels.launch(kernel, values.size, address, dtype, self.xp.asarray(table), rank, values, values.size)


def offset_table(tensor: Tensor, indices: tuple[Any, ...]) -> tuple[tuple[int, ...], Any]:
    """The shape that the indices broadcast to, and the table that `locate` in kernels.cu reads."""
    terms = [
        np.ascontiguousarray(np.where((index >= 0) & (index < size), index * stride, _OUT_OF_RANGE), dtype=np.int64)
        for index, size, stride in zip(map(np.asarray, indices), tensor.shape, tensor.strides, strict=True)
    ]
    shape = np.broadcast_shapes(*(term.shape for term in terms))
    if math.prod(shape) >= 2**32:
        raise MemoryError(f"a sample of {tensor.name} with shape {shape} is too large")
    terms += [np.zeros(1, dtype=np.int64)] * (MAX_TERMS - len(terms))
    dimensions = np.zeros((len(shape), 1 + MAX_TERMS), dtype=np.int64)
    dimensions[:, 0] = shape[::-1]
    for column, term in enumerate(terms, 1):
        steps = [0 if size == 1 else stride // 8 for size, stride in zip(term.shape, term.strides)]
        dimensions[: term.ndim, column] = steps[::-1]
    starts = np.cumsum([MAX_TERMS + dimensions.size] + [term.size for term in terms[:-1]])
    return shape, np.concatenate([starts, dimensions.ravel(), *(term.ravel() for term in terms)])


def _run_first_guess(graph: Graph, addresses: list[int]) -> None:
    """Run cuDNN's first guess on the current stream. Every candidate is checked against its dropout mask."""
    device = open_device()
    _, executable = GraphPlanner(graph, device, Restrictions()).first_guess()
    workspace, stream = device.cupy.cuda.alloc(executable.workspace_bytes), device.cupy.cuda.get_current_stream()
    executable.run(addresses, workspace.ptr, stream.ptr)
    stream.synchronize()
