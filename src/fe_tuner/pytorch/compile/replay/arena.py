"""The memory that CUDA graphs work in, which PyTorch's allocator may take back between any two calls.

The allocator keeps free memory apart for each stream, so a stream that nobody else uses is a pool. A graph is captured
on it, and frees all that it took. Each replay allocates the stream's free blocks again for as long as it needs them.
If memory has run short meanwhile, or the program has called `empty_cache`, they are gone, and so are the graphs.
"""

import bisect
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ....gpu.runtime.cuda_graphs import allocation_of
from ....gpu.system.device import Device, open_device
from ... import private

_LARGEST_SMALL = 2**20  # the allocator serves requests up to this size from segments of their own
_MOST_LENDERS = 64  # for one stream
_LARGE_SHARE = 1 / 8  # of all reserved memory, from which on an arena is worth sharing with calls that do not replay

Ranges = list[tuple[int, int]]  # the first address of each, and the one after its last


class Held(list[int]):
    """The addresses of blocks from PyTorch's allocator, which `clear` gives back. Tensors would cost the host more."""

    def __init__(self, sizes: list[int], stream: int) -> None:
        allocator = private.allocator()
        self._free = allocator.free
        try:
            self.extend(map(allocator.allocate, sizes, itertools.repeat(stream)))
        except torch.OutOfMemoryError:
            self.clear()

    def clear(self) -> None:
        while self:
            self._free(self.pop())

    __del__ = clear


class Arena:
    """It serves calls on the stream `caller` alone, whose order keeps them apart on the GPU. They hold the `lock`."""

    def __init__(self, device: Device, caller: torch.cuda.Stream, is_first: bool) -> None:
        self.device, self.caller, self.lock = device, caller, threading.Lock()
        self.is_first = is_first  # of its kind, for that stream
        self.caller_address = caller.cuda_stream
        self._own_stream = device.cupy.cuda.Stream(non_blocking=True)  # PyTorch's come from a pool, which all share
        self.stream = torch.cuda.ExternalStream(self._own_stream.ptr, device.ordinal)
        self.generation = 0  # a graph holds for as long as this stays the same
        self.is_lent = self.is_large = self._is_expandable = False
        self.backward: Any = None  # the capture that may follow the replay to which it is lent
        self.call_in: Any = None  # ends its loan while the storage lives
        self.most_input_bytes = 0.0  # of a call that may run here without a graph
        self.nbytes = 0
        self._runtime = device.cupy.cuda.runtime
        self._sizes: list[int] = []
        self._addresses: list[int] = []
        self._allocations: dict[int, int | None] = {}  # the driver's number for each segment, by its address
        self._free: Ranges = []

    def hold(self) -> Held | None:
        """Take all of its free memory, if any is left. That ends the generation if some has gone."""
        return self._hold_as_surveyed() or self.survey()

    def _hold_as_surveyed(self) -> Held | None:
        # A quick look first, or memory that has been given back would be allocated again.
        if not self._allocations or allocation_of(first := next(iter(self._allocations))) != self._allocations[first]:
            return None
        if (held := Held(self._sizes, self._own_stream.ptr)) != self._addresses:
            return None
        return held if [*map(allocation_of, self._allocations)] == [*self._allocations.values()] else None

    def survey(self) -> Held | None:
        """Learn which blocks are free, and take them. If any that a graph may use is not, the generation ends."""
        everywhere = [each for each in torch.cuda.memory_snapshot() if each["device"] == self.device.ordinal]
        segments = self._own(everywhere)
        blocks = [block for segment in segments for block in _free_blocks(segment)]
        free = _joined([(address, address + size) for size, address, _ in blocks])
        # The largest go first, so that no request has a larger block to split than its own.
        self._sizes = sorted(
            (piece for size, _, is_small in blocks for piece in _requests(size, is_small)), reverse=True
        )
        self._addresses = list(held := Held(self._sizes, self._own_stream.ptr))
        allocations = {segment["address"]: allocation_of(segment["address"]) for segment in segments}
        if not _covers([(address, address + size) for address, size in zip(self._addresses, self._sizes)], free):
            free, allocations = [], {}
        if not (allocations and self._allocations.items() <= allocations.items() and _covers(free, self._free)):
            self.generation, self.most_input_bytes = self.generation + 1, 0
        self._free, self._allocations, self.nbytes = free, allocations, _total(segments)
        self._is_expandable = any(segment["is_expandable"] for segment in segments)
        self.is_large = self.nbytes >= _LARGE_SHARE * _total(everywhere)
        return held if allocations else None

    def _own(self, segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The stream's segments, with those first that the allocator is sure to release when it is short."""
        own = (segment for segment in segments if segment["stream"] == self._own_stream.ptr)
        return sorted(own, key=lambda segment: segment["active_size"] > 0)

    def has_grown(self) -> bool:
        return _total(self._own(torch.cuda.memory_snapshot())) > 1.25 * self.nbytes

    def run(self, work: Callable[[], Any]) -> Any:
        """Run work on the arena's stream, and so in its memory, in the order of the caller's stream."""
        self.stream.wait_stream(self.caller)
        try:
            with torch.cuda.stream(self.stream):
                return work()
        finally:
            self.caller.wait_stream(self.stream)

    def move(self, target: int, source: int, nbytes: int) -> None:
        """Copy memory on the caller's stream."""
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDeviceToDevice, self.caller_address)

    def lend_or_free(self, held: list[Any], lent: torch.UntypedStorage | None, backward: Any) -> None:
        """Free what a call has held. If it lends a storage, keep that and the arena until the storage dies."""
        if lent is None:
            self._free_held(held)
            return
        self.is_lent, self.backward = True, backward
        self.call_in = weakref.finalize(lent, _end_loan, self, held)
        self.call_in.atexit = False

    def end_loan(self, held: list[Any]) -> None:
        self._free_held(held)
        self.backward, self.is_lent = None, False

    def _free_held(self, held: list[Any]) -> None:
        # Before it unmaps expandable memory, the allocator waits only for the stream that allocated it.
        if self._is_expandable and not self._runtime.streamIsCapturing(self.caller_address):
            self.stream.wait_stream(self.caller)
        held.clear()


_end_loan = torch.compiler.disable(Arena.end_loan)  # a storage may die anywhere, and Dynamo compiles all that it sees


class Arenas:
    """Those of one stream: one for calls that are done with it when they return, and as many as must be lent."""

    def __init__(self, ordinal: int) -> None:
        self._device, self._caller = open_device(ordinal), torch.cuda.current_stream(ordinal)
        self._by_kind: dict[bool, list[Arena]] = {False: [], True: []}

    def idle(self, lends: bool) -> Arena | None:
        arenas = self._by_kind[lends]
        if all(arena.is_lent for arena in arenas) and len(arenas) < _MOST_LENDERS:
            with self._device.current():
                arenas.append(Arena(self._device, self._caller, not arenas))
        return next((arena for arena in arenas if not arena.is_lent), None)

    def first_lender(self) -> Arena | None:
        return next(iter(self._by_kind[True]), None)

    def __iter__(self) -> Iterator[Arena]:
        return iter([*self._by_kind[False], *self._by_kind[True]])


_by_stream: dict[tuple[int, int], Arenas] = {}


def arenas_of(ordinal: int, stream: int) -> Arenas:
    """`stream` is the address of the GPU's current stream."""
    return _by_stream.get((ordinal, stream)) or _by_stream.setdefault((ordinal, stream), Arenas(ordinal))


def empty_cache_but_for(locked: Arena) -> None:
    """Release the allocator's free memory, but for the arenas'. The caller has this one's lock."""
    with contextlib.ExitStack() as stack:
        for arena in (arena for arenas in list(_by_stream.values()) for arena in arenas):
            if arena is not locked:
                if not arena.lock.acquire(blocking=False):
                    continue
                stack.callback(arena.lock.release)
            if arena.nbytes and not arena.is_lent:
                with torch.cuda.device(arena.device.ordinal):
                    stack.callback((arena.hold() or []).clear)
        torch.cuda.empty_cache()


def _total(segments: Sequence[dict[str, Any]]) -> int:
    return sum(segment["total_size"] for segment in segments)


def _free_blocks(segment: dict[str, Any]) -> Iterator[tuple[int, int, bool]]:
    """The size and the address of each that a request can get, and whether it is for small requests."""
    address, is_small = segment["address"], segment["segment_type"] == "small"
    for block in segment["blocks"]:
        if block["state"] == "inactive" and (is_small or block["size"] > _LARGEST_SMALL):
            yield block["size"], address, is_small
        address += block["size"]


def _requests(size: int, is_small: bool) -> list[int]:
    """The requests that take a whole block."""
    if not is_small:
        return [size]
    return [min(_LARGEST_SMALL, size - start) for start in range(0, size, _LARGEST_SMALL)]


def _joined(ranges: Ranges) -> Ranges:
    joined: Ranges = []
    for start, end in sorted(ranges):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _covers(ranges: Ranges, wanted: Ranges) -> bool:
    joined = [(0, 0), *_joined(ranges)]
    return all(end <= joined[bisect.bisect(joined, start, key=lambda each: each[0]) - 1][1] for start, end in wanted)
