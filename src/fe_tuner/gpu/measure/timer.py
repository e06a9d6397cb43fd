"""Measures GPU time with the host hidden."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..system.device import Device
from . import kernels

# Short calls are timed in bursts, since a pair of events costs about as much as a small kernel.
_BURST_US = 120.0
_LONGEST_BURST = 8
_PORTABLE_AND_MAPPED = 3


class Timer:
    """Times calls behind a gate kernel, which holds the GPU until the host has queued the whole sample."""

    def __init__(self, device: Device) -> None:
        self._cuda = device.cupy.cuda
        self._released = ctypes.c_int64.from_address(self._cuda.runtime.hostAlloc(8, _PORTABLE_AND_MAPPED))
        self._released.value = 0
        self._filler_bytes = 3 * self._cuda.Device(device.ordinal).attributes["L2CacheSize"]
        self._events: list[tuple[Any, Any]] = []

    def time(
        self, calls: Sequence[Callable[[], object]], bursts: Sequence[int], rounds: int, cold: bool = False
    ) -> list[list[float]]:
        """µs per call, `rounds` times each, in turns. The calls must queue their work on CuPy's current stream.

        With `cold`, each call is timed alone, after the L2 cache has been emptied.
        """
        bursts = [1] * len(calls) if cold else bursts
        filler = self._cuda.alloc(self._filler_bytes * cold)
        # The order rotates, so that no call always follows the same one.
        order = [(turn + shift) % len(calls) for shift in range(rounds) for turn in range(len(calls))]
        while len(self._events) < len(order):
            self._events.append((self._cuda.Event(), self._cuda.Event()))
        for which, (start, stop) in zip(order, self._events):
            ticket = self._released.value + 1
            kernels.launch("gate", 1, ctypes.addressof(self._released), ticket)
            try:
                if cold:
                    kernels.launch("evict", self._filler_bytes // 16, filler.ptr, self._filler_bytes // 16)
                if bursts[which] > 1:
                    calls[which]()  # warms the caches after another call's turn
                start.record()
                for _ in range(bursts[which]):
                    calls[which]()
                stop.record()
            finally:
                self._released.value = ticket
        self._cuda.get_current_stream().synchronize()
        times: list[list[float]] = [[] for _ in calls]
        for which, (start, stop) in zip(order, self._events):
            times[which].append(1000 * self._cuda.get_elapsed_time(start, stop) / bursts[which])
        return times


def burst_lengths(single_us: Sequence[float]) -> list[int]:
    """One length for all that are close, so that they share the events' cost alike."""
    best = min(single_us)
    length = max(1, min(_LONGEST_BURST, round(_BURST_US / max(best, 1.0))))
    return [length if time < 3 * best else 1 for time in single_us]


@functools.cache
def timer(device: Device) -> Timer:
    return Timer(device)
