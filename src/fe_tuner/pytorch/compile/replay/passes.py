"""Runs a backward pass in its forward pass's arena, where it reuses each saved tensor's memory as eager's would.

That takes the tensors that own the memory, which only a capture or a launch has. So both passes are captured at once,
on the wiring that an earlier step has shown. Only a stream's first arena does this: the backward passes of a chain of
regions take less room in the one arena that they all share.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ....gpu.runtime.cuda_graphs import beside_any_capture
from ... import private
from ..constants import Boxed
from .arena import Arena, arenas_of
from .capture import BackwardCapture, launch_inside
from .region import Region
from .replayer import Replayer
from .trial import Trial
from .wiring import Wiring, saved_places, wiring_of


class _Launched(NamedTuple):
    """A forward pass that was launched, and whose size may yet be captured."""

    trial: Trial
    places: dict[Hashable, int]
    arena: Arena
    held: list[Any]  # its own outputs, while it has the arena on loan


class Pair:
    """The two passes of one graph."""

    def __init__(self) -> None:
        self.launched: _Launched | None = None

    def replayer(self, region: Region, code: Boxed) -> Replayer:
        if region.is_backward:
            return _Backward(region, code, self)
        return Replayer(region, code) if region.returned is None else _Forward(region, code, self)


class _Pass(Replayer):
    def __init__(self, region: Region, code: Boxed, pair: Pair) -> None:
        super().__init__(region, code)
        self._pair = pair


class _Forward(_Pass):
    def _note_launch(self, trial: Trial, outputs: list[Any], arena: Arena, held: list[Any]) -> None:
        if arena.is_first and (held or trial.calls > 1):
            self._pair.launched = _Launched(trial, saved_places(self._region, outputs), arena, held)


class _Backward(_Pass):
    def _run(self, inputs: list[Any], stream: int) -> Any:
        if private.replaying().keeps_graph():  # another backward pass may read what was saved
            return super()._run(inputs, stream)
        arena = arenas_of(self._region.device.index, stream).first_lender()
        if arena and (capture := arena.backward) and capture.key == self._paired_key(inputs, stream):
            self._note(True, "it is replayed with its forward pass")
            return self._replay(capture, inputs)
        launched = self._pair.launched
        if launched and launched.arena is arena and (wiring := wiring_of(self._region, inputs, launched.places)):
            self._pair.launched = None
            launched.trial.capture_backward = functools.partial(self._capture_after, wiring, threading.get_ident())
            return self._launch_after(launched, wiring, inputs)
        return super()._run(inputs, stream)

    def _paired_key(self, inputs: list[Any], stream: int) -> Hashable:
        return self, self._key(self._sizes(inputs), stream, inputs)

    def _launch_after(self, forward: _Launched, wiring: Wiring, inputs: list[Any]) -> Any:
        """Launch it where its forward pass was launched."""
        if not (forward.held and forward.arena.lock.acquire(blocking=False)):
            return self._launch(inputs)
        try:
            # `inputs` stay alive, since what the caller's stream has allocated must not be freed on another.
            owners = [forward.held[wiring.saved[at]] if at in wiring.saved else own for at, own in enumerate(inputs)]
            forward.held.clear()
            with beside_any_capture():
                return launch_inside(forward.arena, self._region.freeing_its_inputs(), self._code, owners)[0]
        finally:
            forward.arena.lock.release()

    def _capture_after(self, wiring: Wiring, thread: int, outputs: list[Any], arena: Arena) -> BackwardCapture:
        """`thread` has launched this code. PyTorch sets cuBLAS and cuDNN up for each thread, which no capture may."""
        inputs = wiring.inputs(outputs)
        outputs.clear()
        key = self._paired_key(inputs, arena.caller_address)

        def capture() -> BackwardCapture:
            with self._device.current(), beside_any_capture():
                try:
                    return BackwardCapture(key, self._region, self._code, inputs, arena, wiring.saved)
                finally:
                    self._device.forget_error()  # which a failed capture leaves in its thread

        return capture() if thread == threading.get_ident() else _in_autograds_thread(capture, self._region.device)


def _in_autograds_thread(work: Callable[[], Any], device: torch.device) -> Any:
    """Call `work` in the thread that runs this GPU's backward passes."""
    results = []
    leaf = torch.empty(0, device=device, requires_grad=True)
    with leaf.register_hook(lambda _: results.append(work())):
        torch.autograd.backward(leaf, torch.empty_like(leaf))
    return results[0]
