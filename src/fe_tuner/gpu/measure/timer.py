"""Measures the GPU time that a call adds between other kernels, with the host hidden."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

from ..runtime.cuda_graphs import CudaGraph
from ..system.device import Device
from . import kernels

# Short calls are timed in bursts, since a pair of events costs about as much as a small kernel.
_BURST_US = 120.0
_LONGEST_BURST = 8
_PORTABLE_AND_MAPPED = 3
_OVERHEAD_ROUNDS = 11
_LEAST_US = 0.1

Call = Callable[[], object]


class _Sample(NamedTuple):
    before: Call  # warms the caches after another call's turn
    timed: Call


def _nothing() -> None:
    pass


class Timer:
    """Each call is followed by a small kernel, whose time is taken off, so that no call overlaps its own repeat.

    A gate kernel holds the GPU until the host has queued the whole sample. Calls must use CuPy's current stream.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._cuda = device, device.cupy.cuda
        self._released = ctypes.c_int64.from_address(self._cuda.runtime.hostAlloc(8, _PORTABLE_AND_MAPPED))
        self._released.value = 0
        self._counter = self._cuda.Memory(8)
        self._filler_bytes = 3 * self._cuda.Device(device.ordinal).attributes["L2CacheSize"]
        self._events: list[tuple[Any, Any]] = []
        self._overheads: dict[tuple[int, bool], float] = {}

    def time(self, calls: Sequence[Call], bursts: Sequence[int], rounds: int, cold: bool = False) -> list[list[float]]:
        """µs per call, `rounds` times each, in turns. With `cold`, each runs alone, after the L2 cache is emptied."""
        bursts = [1] * len(calls) if cold else bursts
        samples = [self._launched(call, burst) for call, burst in zip(calls, bursts)]
        return self._per_call(self._in_turns(samples, rounds, cold), bursts, captured=False)

    def time_captured(self, calls: Sequence[Call], bursts: Sequence[int], rounds: int) -> list[list[float]]:
        """The same with each burst in one CUDA graph, as in a model's. Raises RuntimeError if that cannot be."""
        samples = [self._captured(call, burst) for call, burst in zip(calls, bursts)]
        return self._per_call(self._in_turns(samples, rounds), bursts, captured=True)

    def _burst(self, call: Call, length: int) -> None:
        for _ in range(length):
            call()
            kernels.launch("neighbour", 1, self._counter.ptr)

    def _launched(self, call: Call, length: int) -> _Sample:
        before = functools.partial(self._burst, call if length > 1 else _nothing, 1)
        return _Sample(before, functools.partial(self._burst, call, length))

    def _captured(self, call: Call, length: int) -> _Sample:
        def work(stream: int) -> None:
            with self._device.capture_stream:
                self._burst(_nothing, 1)
                self._burst(call, length)

        graph, stream = CudaGraph(self._device, work), self._cuda.get_current_stream().ptr
        return _Sample(lambda: graph.launch(stream), lambda: graph.launch(stream))

    def _per_call(self, totals: list[list[float]], bursts: Sequence[int], captured: bool) -> list[list[float]]:
        for length in bursts:
            if (length, captured) not in self._overheads:
                empty = self._captured(_nothing, length) if captured else self._launched(_nothing, length)
                self._overheads[length, captured] = median(self._in_turns([empty], _OVERHEAD_ROUNDS)[0])
        return [
            [max(_LEAST_US, (total - self._overheads[length, captured]) / length) for total in own]
            for own, length in zip(totals, bursts)
        ]

    def _in_turns(self, samples: Sequence[_Sample], rounds: int, cold: bool = False) -> list[list[float]]:
        filler = self._cuda.alloc(self._filler_bytes if cold else 0)
        # The order rotates, so that no call always follows the same one.
        order = [(turn + shift) % len(samples) for shift in range(rounds) for turn in range(len(samples))]
        while len(self._events) < len(order):
            self._events.append((self._cuda.Event(), self._cuda.Event()))
        for which, (start, stop) in zip(order, self._events):
            ticket = self._released.value + 1
            kernels.launch("gate", 1, ctypes.addressof(self._released), ticket)
            try:
                if cold:
                    kernels.launch("evict", self._filler_bytes // 16, filler.ptr, self._filler_bytes // 16)
                samples[which].before()
                start.record()
                samples[which].timed()
                stop.record()
            finally:
                self._released.value = ticket
        self._cuda.get_current_stream().synchronize()
        times: list[list[float]] = [[] for _ in samples]
        for which, (start, stop) in zip(order, self._events):
            times[which].append(1000 * self._cuda.get_elapsed_time(start, stop))
        return times


def burst_lengths(single_us: Sequence[float]) -> list[int]:
    """How many calls make a sample: one number for all that are close to the best, and 1 for the rest."""
    best = min(single_us)
    length = max(1, min(_LONGEST_BURST, round(_BURST_US / max(best, 1.0))))
    return [length if time < 3 * best else 1 for time in single_us]


@functools.cache
def timer(device: Device) -> Timer:
    return Timer(device)
