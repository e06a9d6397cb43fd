"""Times ways to run a model's step against each other, by the wall clock, and finds the memory that each takes."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median, quantiles
from typing import NamedTuple

import torch

Step = Callable[[], object]

WARM_UP = 18  # plans learn to launch their kernels directly after 16 calls, and a replay is timed before that
_SAMPLE_S, _FEWEST_ROUNDS, _GOOD_ENOUGH = 0.02, 6, 0.005


class Timing(NamedTuple):
    """The times of the last two steps, which are PyTorch's and ours. `others_ms` has those of the steps before."""

    pytorch_ms: float
    ours_ms: float
    gain: float
    error: float  # the gain's standard error, as a share of it
    others_ms: tuple[float, ...] = ()


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _sample(step: Step, count: int, depth: int = 0) -> float:
    if depth:  # vary the stack's depth, since calls are slow where CPython's stack crosses into a new block
        return _sample(step, count, depth - 1)
    _wait_for_the_gpu()
    started = time.perf_counter()
    for _ in range(count):
        step()
    _wait_for_the_gpu()
    return (time.perf_counter() - started) / count


def timing(steps: Sequence[Step], warm_up: int, longest_s: float = 3.0) -> Timing:
    """Time the steps in turns, since a host's speed drifts. The gain is the median ratio of the last two."""
    for step in [*steps] * warm_up:
        step_s = _sample(step, 1)
    count, deadline = math.ceil(_SAMPLE_S / step_s), time.perf_counter() + longest_s
    rounds: list[list[float]] = []
    while True:
        for order in (1, -1):
            rounds.append([_sample(step, count, 37 * len(rounds) % 128) for step in steps[::order]][::order])
        low, gain, high = quantiles(theirs / ours for *_, theirs, ours in rounds)
        error = 0.93 * (high - low) / gain / math.sqrt(len(rounds))  # of a median, by the normal law
        if len(rounds) >= _FEWEST_ROUNDS and (error < _GOOD_ENOUGH or time.perf_counter() > deadline):
            *others_ms, theirs_ms, ours_ms = (1000 * median(side) for side in zip(*rounds))
            return Timing(theirs_ms, ours_ms, gain, error, tuple(others_ms))


def marked(step: Step) -> Step:
    """The step as `reduce-overhead` needs it, which may then overwrite the last one's outputs."""

    def run() -> object:
        torch.compiler.cudagraph_mark_step_begin()
        return step()

    return run


def peak_bytes(step: Step, has_a_pool: bool = False) -> int:
    """The most memory that steps reserve beyond what is in use between them. `reduce-overhead` has a pool too."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    pools = [each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
    before = torch.cuda.memory_reserved() - has_a_pool * sum(pools)
    for _ in range(WARM_UP):
        _sample(step, 1)
    return torch.cuda.max_memory_reserved() - before


def captured(step: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
