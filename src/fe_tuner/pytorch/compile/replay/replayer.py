"""Decides for each call of a region whether to launch its kernels, to capture them or to replay them."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from ....errors import first_line
from ....gpu.runtime.arrays import torch_library
from ....gpu.runtime.cuda_graphs import beside_any_capture
from ....gpu.system.device import Device, open_device
from ... import private
from ...switches import has_saved_tensor_hooks, is_watched, launch_switches
from ..addresses import Addresses
from ..constants import Boxed
from ..folded import constant_addresses
from ..session import Session
from .arena import Arena, arenas_of, empty_cache_but_for
from .capture import BackwardCapture, Capture, launch_inside
from .captures import Captures, Key
from .casts import cast_in_place
from .loans import lent_storages
from .region import Region, drawn_seeds
from .trial import Trial

_MOST_SIZES = 1024
_FIRST_CALLS = 8  # which a small region launches in an arena, unless it has a graph sooner
_MOST_GROWTH = 4  # of the inputs of a call with no graph, over a captured one's, if it is to share that one's arena


class Replayer:
    """Stands in for a region's code. Like a compilation's decisions, it must be shown its session before it runs."""

    def __init__(self, region: Region, code: Boxed) -> None:
        self._region, self._code, self._lends = region, code, region.returned is not None
        self._is_on, self._captures, self._addresses = False, Captures(), Addresses(region.fixed)
        self._trials: dict[Hashable, Trial] = {}
        self._first_calls = _FIRST_CALLS * region.starts_inside

    def holds(self, session: Session) -> bool:
        self.adopt(session)
        return True

    def adopt(self, session: Session) -> None:
        """Follow this session's options, and report to its summary."""
        self._note = functools.partial(session.router.note_region, self._region.name)
        if not session.cuda_graphs:
            self._note(False, "cuda_graphs is off, or Inductor's own graphs are on")
        elif self._region.obstacle or torch.cuda.get_allocator_backend() != "native" or not private.allocator():
            self._note(False, self._region.obstacle or "PyTorch's allocator is not its native one")
        else:
            self._note(False, "no call has been repeated often enough")
            self._is_on = True

    @functools.cached_property
    def _device(self) -> Device:
        return open_device(self._region.device.index)

    def __call__(self, inputs: list[Any]) -> Any:
        for count in self._region.seeds:
            inputs.append(drawn_seeds(count, self._region.device))
        if not self._is_on or (is_watched() and not private.only_checks_a_first_call()):
            return self._launch(inputs)
        if self._lends and has_saved_tensor_hooks():  # which may use a saved tensor on any stream, unlike the arena
            return self._launch(inputs)
        device = self._device
        if device.current_context() == device.context and not torch_library().is_elsewhere(device.ordinal):
            return self._call(inputs)
        with torch.cuda.device(device.ordinal), device.current():
            return self._call(inputs)

    def _call(self, inputs: list[Any]) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return self._launch(inputs)
        return self._run(inputs, torch_library().current_stream(self._region.device.index))

    def _sizes(self, inputs: list[Any]) -> Hashable:
        region, at = self._region, inputs.__getitem__
        sizes = (*[(each.shape, each.stride()) for each in map(at, region.sized)], *map(at, region.numbers))
        if region.scalars:
            sizes += tuple(repr(at(place).item()) for place in region.scalars)  # which tells 0.0 from -0.0
        return sizes

    def _key(self, sizes: Hashable, stream: int, inputs: list[Any]) -> Key:
        # A filter that a plan has prepared dies with its constant, whose address the next one may get.
        return sizes, stream, launch_switches(), constant_addresses.deaths, self._addresses.of(inputs)

    def _run(self, inputs: list[Any], stream: int) -> Any:
        trial = self._trials.get(sizes := self._sizes(inputs)) or self._new_trial(sizes)
        trial.calls += 1
        if not trial.has_won and self._has_lost(trial, stream):
            return self._launch(inputs)
        for capture in self._captures.by_key.get(key := self._key(sizes, stream, inputs), ()):
            if (outputs := self._timed_replay(capture, trial, inputs)) is not None:
                return outputs
        with beside_any_capture():
            return self._miss(key, trial, inputs, arenas_of(self._region.device.index, stream).idle(self._lends))

    def _launch(self, inputs: list[Any]) -> Any:
        if not self._region.is_backward:
            return self._code(inputs)
        cast_in_place(outputs := list(self._code(inputs)), self._region.casts)
        if not lent_storages:
            return outputs
        # Inductor may leave a gradient in the place of a saved tensor.
        return [
            each.clone() if isinstance(each, torch.Tensor) and each.untyped_storage() in lent_storages else each
            for each in outputs
        ]

    def _timed_replay(self, capture: Capture, trial: Trial, inputs: list[Any]) -> list[Any] | None:
        if trial.has_won:
            return self._replay(capture, inputs)
        return trial.replay(functools.partial(self._replay, capture, inputs))

    def _replay(self, capture: Capture | BackwardCapture, inputs: list[Any]) -> list[Any] | None:
        if (outputs := capture.replay(inputs)) is not None:
            self._captures.count_replay(capture)
        return outputs

    def _miss(self, key: Key, trial: Trial, inputs: list[Any], arena: Arena | None) -> Any:
        """Capture the call if that is due. Otherwise launch it, in the arena where that saves memory."""
        capture = None
        if arena and arena.lock.acquire(blocking=False):
            try:
                if not arena.is_lent and self._captures.is_due(key) and trial.launched:
                    capture = self._capture(key, trial, inputs, arena)
                elif not arena.is_lent and self._belongs_inside(arena, trial, inputs):
                    return self._launch_inside(arena, trial, inputs)
            finally:
                arena.lock.release()
        if capture and (outputs := self._timed_replay(capture, trial, inputs)) is not None:
            return outputs
        trial.left_free_memory = True
        launched = trial.launch(functools.partial(self._launch, inputs))
        if arena:
            self._note_launch(trial, launched, arena, [])
        return launched

    def _belongs_inside(self, arena: Arena, trial: Trial, inputs: list[Any]) -> bool:
        if self._input_bytes(inputs) < arena.most_input_bytes:
            return True
        if not (arena.is_first and self._first_calls > 0):
            return False
        self._first_calls -= 1
        trial.left_free_memory = True  # as Inductor's tuning of its kernels does
        return True

    def _launch_inside(self, arena: Arena, trial: Trial, inputs: list[Any]) -> list[Any]:
        def timed(own: list[Any]) -> Any:
            return trial.launch(functools.partial(self._code, own))

        trial.ran_inside = True
        outputs, held = launch_inside(arena, self._region, timed, inputs)
        self._note_launch(trial, outputs, arena, held)
        return outputs

    def _note_launch(self, trial: Trial, outputs: list[Any], arena: Arena, held: list[Any]) -> None:
        """A forward pass tells its backward pass of a call that had no graph. `held` is empty unless it ran inside."""

    def _input_bytes(self, inputs: list[Any]) -> int:
        return sum(inputs[place].nbytes for place in self._region.copied)

    def _capture(self, key: Key, trial: Trial, inputs: list[Any], arena: Arena) -> Capture | None:
        if trial.left_free_memory:
            empty_cache_but_for(arena)
            trial.left_free_memory = False
        try:
            capture = Capture(
                self._region, self._code, inputs, arena, trial.capture_backward if arena.is_first else None
            )
            # A replay frees nothing on its way, so it needs more room than launching does.
            if (room := torch.cuda.mem_get_info(self._region.device)[0] / arena.nbytes) < 1:
                raise MemoryError("too little of the GPU's memory is free")
        except Exception as error:  # noqa: BLE001  launching will raise it again, unless capturing was its cause
            self._device.forget_error()
            self._lose(trial, f"it could not be captured: {first_line(error)}")
            return None
        self._captures.add(key, capture)
        self._first_calls = 0
        if arena.is_large:
            most = self._input_bytes(inputs) * min(_MOST_GROWTH, 1 + room / 2)
            arena.most_input_bytes = max(arena.most_input_bytes, most)
        if not trial.has_won:
            self._note(True, "it is being timed")
        return capture

    def _new_trial(self, sizes: Hashable) -> Trial:
        if len(self._trials) >= _MOST_SIZES:
            self._trials = {own: self._trials[own] for own in self._captures.sizes() & self._trials.keys()}
        return self._trials.setdefault(sizes, Trial(sizes))

    def _has_lost(self, trial: Trial, stream: int) -> bool:
        """Whether the size is not worth replaying, by the times that have come in."""
        if trial.has_lost():
            return True
        with beside_any_capture():
            verdict = trial.verdict()
            if verdict and verdict.replays:
                trial.has_won = True
                self._note(True, verdict.reason)
            elif verdict:
                self._lose(trial, verdict.reason)
                if trial.ran_inside and any(each.has_grown() for each in arenas_of(self._device.ordinal, stream)):
                    torch.cuda.empty_cache()  # or it would now reserve that memory twice
                trial.ran_inside = False
        return trial.has_lost()

    def _lose(self, trial: Trial, reason: str) -> None:
        trial.lose()
        self._captures.drop(trial.sizes)
        if not self._captures.by_key:
            self._note(False, reason)
