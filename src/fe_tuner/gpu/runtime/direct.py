"""Launches a plan's kernels through the driver itself: half the host time of cuDNN's way, and the same GPU time.

The kernels, their settings and their parameters are read from captures of the plan.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..system import loader
from ..system.device import Device
from .cuda_graphs import Node, captured, checked, nodes_of
from .pointers import find_pointers
from .step_kernels import launch_config

_MOST_NODES = 32
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # the keys of cuLaunchKernelEx's `extra`
_OF_THE_STREAM = ("PRIORITY", "MEM_SYNC_DOMAIN_MAP", "PROGRAMMATIC_STREAM_SERIALIZATION")  # attributes, not to copy


class _Kernel(NamedTuple):
    function: int
    sizes: tuple[int, ...]  # of the grid and of a block, then the bytes of shared memory
    attributes: tuple[tuple[Any, bytes], ...]
    starts_early: bool
    offsets: tuple[int, ...] | None  # of each parameter; None if they are passed as one buffer
    nbytes: int


class _Memset(NamedTuple):
    item_bytes: int
    value: int
    items: int
    nbytes: int = 8  # its one parameter is its address


class DirectLaunch:
    """Raises RuntimeError unless the work is a chain of kernels and memsets in which only addresses ever change.

    `work` takes addresses and a stream. It is captured with each set of `addresses`, and never run.
    """

    def __init__(
        self, device: Device, work: Callable[[Sequence[int], int], None], addresses: Sequence[Sequence[int]]
    ) -> None:
        steps, parameters = zip(*(_read(device, functools.partial(work, each)) for each in addresses))
        calls = [memoryview(data).cast("Q") for data in parameters]
        pointers = find_pointers(calls, addresses) if len(set(steps)) == 1 else None
        if pointers is None:
            raise RuntimeError("the plan's launches depend on more than its addresses")
        self._pointers, self._addresses = pointers, addresses[0]
        self._words = (ctypes.c_uint64 * len(calls[0])).from_buffer_copy(parameters[0])
        self._launches: list[Callable[[], Any]] = []
        self._configs: list[Any] = []
        self._tables: list[Any] = []  # the launches hold only their addresses
        self._stream, start = 0, ctypes.addressof(self._words)
        for step in steps[0]:
            self._launches.append(self._kernel(step, start) if isinstance(step, _Kernel) else self._memset(step, start))
            start += _whole_words(step.nbytes)

    def run(self, addresses: Sequence[int], stream: int) -> bool:
        """Queue the work, under the device's lock. False if the driver refused a part of it."""
        if addresses != self._addresses:
            words, self._addresses = self._words, addresses
            for word, buffer, offset in self._pointers:
                words[word] = addresses[buffer] + offset
        if stream != self._stream:
            self._stream = stream
            for config in self._configs:
                config.hStream = stream
        for launch in self._launches:  # noqa: SIM110  (a generator would cost a tenth of a launch)
            if launch()[0]:
                return False
        return True

    def _memset(self, step: _Memset, start: int) -> Callable[[], Any]:
        fill = getattr(loader.bindings(), f"cuMemsetD{8 * step.item_bytes}Async")
        address = ctypes.c_uint64.from_address(start)
        return lambda: fill(address.value, step.value, step.items, self._stream)

    def _kernel(self, step: _Kernel, start: int) -> Callable[[], Any]:
        cuda, config = loader.bindings(), launch_config(step.sizes, step.starts_early, step.attributes)
        if step.offsets is None:
            table = (ctypes.c_uint64 * 6)(_BUFFER_POINTER, start, _BUFFER_SIZE, 0, 0, step.nbytes)
            table[3] = ctypes.addressof(table) + 40
            parameters, extra = 0, ctypes.addressof(table)
        else:
            table = (ctypes.c_uint64 * len(step.offsets))(*(start + offset for offset in step.offsets))
            parameters, extra = ctypes.addressof(table), 0
        self._configs.append(config)
        self._tables.append(table)
        return functools.partial(cuda.cuLaunchKernelEx, config, cuda.CUfunction(step.function), parameters, extra)


def _whole_words(nbytes: int) -> int:
    return -(-nbytes // 8) * 8


def _read(device: Device, work: Callable[[int], None]) -> tuple[tuple[_Kernel | _Memset, ...], bytes]:
    """The work's steps and all their parameters. It is captured twice, to see whether its first kernel starts early."""

    def twice(stream: int) -> None:
        work(stream)
        work(stream)

    with captured(device, twice) as graph:
        nodes = nodes_of(graph)
        is_chain = all(node.after == (position,) for position, node in enumerate(nodes[1:]))
        first, second = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        kinds = [node.kind for node in second]
        if not (is_chain and 0 < len(kinds) <= _MOST_NODES and {"KERNEL", "MEMSET"}.issuperset(kinds)):
            raise RuntimeError("the plan is not a short chain of kernels and memsets")
        if kinds != [node.kind for node in first]:
            raise RuntimeError("the plan changes from call to call")
        steps, data = zip(*(_read_kernel(node) if node.kind == "KERNEL" else _read_memset(node) for node in second))
    return steps, b"".join(each.ljust(_whole_words(len(each)), b"\0") for each in data)


def _read_memset(node: Node) -> tuple[_Memset, bytes]:
    found = checked(loader.bindings().cuGraphMemsetNodeGetParams(node.handle))
    if found.height != 1:
        raise RuntimeError("the plan has a memset of several rows")
    return _Memset(found.elementSize, found.value, found.width), int(found.dst).to_bytes(8, "little")


def _read_kernel(node: Node) -> tuple[_Kernel, bytes]:
    cuda, attributes = loader.bindings(), []
    found = checked(cuda.cuGraphKernelNodeGetParams(node.handle))
    for attribute in cuda.CUlaunchAttributeID:
        status, value = cuda.cuGraphKernelNodeGetAttribute(node.handle, attribute)
        is_its_own = not status and not attribute.name.endswith(_OF_THE_STREAM)
        if is_its_own and any(raw := ctypes.string_at(value.getPtr(), 64)):
            attributes.append((attribute, raw))
    grid, block = (found.gridDimX, found.gridDimY, found.gridDimZ), (found.blockDimX, found.blockDimY, found.blockDimZ)
    offsets, data = _read_parameters(found)
    sizes = (*grid, *block, found.sharedMemBytes)
    return _Kernel(int(found.func), sizes, tuple(attributes), node.starts_early, offsets, len(data)), data


def _read_parameters(found: Any) -> tuple[tuple[int, ...] | None, bytes]:
    cuda = loader.bindings()
    if found.extra:
        table = (ctypes.c_uint64 * 5).from_address(int(found.extra))
        extra = {table[0]: table[1], table[2]: table[3]}
        if set(extra) != {_BUFFER_POINTER, _BUFFER_SIZE} or table[4]:
            raise RuntimeError("a kernel takes its parameters in an unknown way")
        return None, ctypes.string_at(extra[_BUFFER_POINTER], ctypes.c_uint64.from_address(extra[_BUFFER_SIZE]).value)
    offsets: list[int] = []
    data = b""
    while (answer := cuda.cuFuncGetParamInfo(found.func, len(offsets)))[0] != cuda.CUresult.CUDA_ERROR_INVALID_VALUE:
        offset, nbytes = checked(answer)
        address = ctypes.c_uint64.from_address(int(found.kernelParams) + 8 * len(offsets)).value
        data = data.ljust(offset, b"\0") + ctypes.string_at(address, nbytes)
        offsets.append(offset)
    if not offsets:
        raise RuntimeError("a kernel's parameters cannot be read")
    return tuple(offsets), data
