"""Decides by timing whether a region is replayed at one set of sizes. It never waits for the GPU."""

import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

# A step has other work for the host too, so a region that keeps it busy for this share of the GPU's time holds it up.
_HOST_SHARE = 0.5
_HOST_GAIN, _TIE = 0.8, 1.02  # the most of launching's times that a replay may take, on the host and on the GPU
_REPLAYS = 4  # that are timed. The first uploads the graph, and any may be disturbed
_RETRY_FACTOR = 16  # a loser is timed again when its calls have grown by so much


class Times(NamedTuple):
    host_ms: float
    gpu_ms: float  # from the first kernel to the last, with any waits for the host between them


class Sample(NamedTuple):
    host_ms: float
    start: torch.cuda.Event
    end: torch.cuda.Event

    def times(self) -> Times | None:
        """None until the GPU has done the work."""
        return Times(self.host_ms, self.start.elapsed_time(self.end)) if self.end.query() else None


def sampled(call: Callable[[], Any]) -> tuple[Any, Sample]:
    """The result of a call on the current stream, and its times."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    started, result = time.perf_counter(), call()
    host_ms = 1000 * (time.perf_counter() - started)
    end.record()
    return result, Sample(host_ms, start, end)


def waits_for_the_host(launched: Times) -> bool:
    return launched.host_ms >= _HOST_SHARE * launched.gpu_ms


def replay_pays(launched: Times, replayed: Times) -> bool:
    return replayed.host_ms < _HOST_GAIN * launched.host_ms and replayed.gpu_ms <= _TIE * max(launched)


class Verdict(NamedTuple):
    replays: bool
    reason: str


class Trial:
    """A size's first call warms it up, its second is timed, and so are its first replays."""

    def __init__(self, sizes: Hashable) -> None:
        self.sizes, self.calls = sizes, 0
        self.left_free_memory = False  # whether its launches have reserved memory that its graph would not use
        self.ran_inside = False  # an arena, with no graph
        self.capture_backward: Any = None  # for a forward pass, once a step has shown how
        self._begin()

    def _begin(self) -> None:
        self._launch: Sample | None = None
        self._replays: list[Sample] = []
        self.launched: Times | None = None
        self.has_won, self._lost_at = False, 0

    def has_lost(self) -> bool:
        if self._lost_at and self.calls >= _RETRY_FACTOR * self._lost_at:
            self._begin()
        return bool(self._lost_at)

    def lose(self) -> None:
        self.has_won, self._lost_at = False, self.calls

    def launch(self, call: Callable[[], Any]) -> Any:
        """Make a call that launches its kernels one by one."""
        if self.calls == 1 or self._launch:
            return call()
        result, self._launch = sampled(call)
        return result

    def replay(self, call: Callable[[], Any]) -> Any:
        """Make a call that replays a graph, or else returns None."""
        if len(self._replays) >= _REPLAYS:
            return call()
        result, sample = sampled(call)
        self._replays += [sample] * (result is not None)
        return result

    def verdict(self) -> Verdict | None:
        """None until the times that decide have come in."""
        self.launched = launched = self.launched or (self._launch and self._launch.times())
        if launched and not waits_for_the_host(launched):
            return Verdict(
                False, f"launching takes the host {launched.host_ms:.2f} ms, and the GPU {launched.gpu_ms:.2f}"
            )
        found = [sample.times() for sample in self._replays] if len(self._replays) >= _REPLAYS else [None]
        if not (launched and all(found)):
            return None
        best = Times(*map(min, zip(*filter(None, found))))
        return Verdict(
            replay_pays(launched, best), f"a replay takes {max(best):.2f} ms, and launching {max(launched):.2f}"
        )
