"""Lets a plan run beside the work that follows it in a CUDA graph."""

import functools
from contextvars import ContextVar
from typing import Any

from ..system.device import Device
from .cuda_graphs import Work, beside_any_capture


class Branch:
    """A plan on these `inputs` may take it. Its caller must leave them and the outputs alone until `join`.

    Only a plan that is being captured does, since the events would cost a launch's host more than the GPU gains.
    """

    def __init__(self, inputs: list[int]) -> None:
        self._inputs = inputs
        self._taken: tuple[Device, int, Any, Any] | None = None

    def is_for(self, addresses: list[int]) -> bool:
        """Not for a call on copies of the inputs, which would be freed too soon."""
        return not self._taken and addresses[: len(self._inputs)] == self._inputs

    def launch(self, device: Device, stream: int, work: Work, workspace: Any) -> None:
        """Queue the work after all that is on the stream so far. It keeps the workspace until the join."""
        side = _side_stream(device, stream).ptr
        _wait(device, side, _event_on(device, stream))
        try:
            work(side)
        finally:
            self._taken = device, stream, _event_on(device, side), workspace

    def join(self) -> None:
        if self._taken:
            with self._taken[0].current():
                _wait(*self._taken[:3])
            self._taken = None


offered: ContextVar[Branch | None] = ContextVar("offered", default=None)


@functools.cache
def _side_stream(device: Device, stream: int) -> Any:
    """One for each stream, since it belongs to that stream's capture until that ends."""
    with beside_any_capture():
        return device.cupy.cuda.Stream(non_blocking=True)


def _event_on(device: Device, stream: int) -> Any:
    event = device.cupy.cuda.Event(disable_timing=True)
    device.cupy.cuda.runtime.eventRecord(event.ptr, stream)
    return event


def _wait(device: Device, stream: int, event: Any) -> None:
    device.cupy.cuda.runtime.streamWaitEvent(stream, event.ptr)
