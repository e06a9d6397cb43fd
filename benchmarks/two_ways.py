"""Times a call between other kernels in the two ways that programs run it, with none of fe_tuner's own timer.

Each call is followed by a small kernel of PyTorch's, whose time is taken off.
"""

import functools
from collections.abc import Callable
from statistics import median

import torch

Call = Callable[[], object]
WAYS = ("from Python", "in a CUDA graph")

_ROUNDS, _WARM_CALLS, _SAMPLE_US = 7, 20, 2000
_SLEEP_CYCLES_PER_CALL = 200_000  # about 100 µs, which is longer than the host takes to queue one


@functools.cache
def _spacer() -> Call:
    return functools.partial(torch.zeros(256, device="cuda").add_, 1)


def _burst(call: Call, length: int) -> None:
    for _ in range(length):
        call()
        _spacer()()


def _captured(work: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        work()
    finally:
        graph.capture_end()
    graph.replay()
    return graph.replay


def _microseconds(work: Call, calls: int) -> float:
    """The GPU sleeps while the host queues the work, so the queue is full when it starts."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_SLEEP_CYCLES_PER_CALL * calls)
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return 1000 * start.elapsed_time(stop)


@functools.cache
def stream() -> torch.cuda.Stream:
    """Where calls are timed. A backward pass can be captured only if its forward pass ran there too."""
    return torch.cuda.Stream()


def gpu_times(calls: dict[str, Call]) -> dict[str, list[float]]:
    """Each call's µs in each of WAYS, as the median of samples taken in turns."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream()):
        for call in calls.values():
            _burst(call, _WARM_CALLS)
        length = max(2, min(16, round(_SAMPLE_US / max(_microseconds(call, 1) for call in calls.values()))))
        bursts = [functools.partial(_burst, call, length) for call in (lambda: None, *calls.values())]
        ways = []
        for works, queued in ((bursts, length), (list(map(_captured, bursts)), 1)):
            rounds = [[_microseconds(work, queued) for work in works] for _ in range(_ROUNDS)]
            empty, *totals = map(median, zip(*rounds))
            ways.append([(total - empty) / length for total in totals])
    return {name: list(times) for name, times in zip(calls, zip(*ways))}
