"""One CUDA graph of a region, for one set of sizes and of fixed addresses."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ....gpu.runtime.arrays import torch_library
from ....gpu.runtime.cuda_graphs import CudaGraph
from ... import private
from ..addresses import borrowed, span
from ..constants import Boxed
from .arena import Arena
from .copies import Copier
from .region import Region
from .results import Results

_LONGEST_WAIT_S = 0.02  # for another thread, which may be finding plans for a new size
_capturing = threading.RLock()


class Capture:
    """Captures the code without running it. Raises RuntimeError if it cannot. The caller has the arena's lock."""

    def __init__(self, region: Region, code: Boxed, inputs: list[Any], arena: Arena) -> None:
        self._arena, self._copied, self.used_at = arena, region.copied, 0
        frees = _count_frees(region.device)
        with arena.device.lock, _no_waits_for_the_device(), torch.cuda.stream(arena.stream):
            self._record(region, code, inputs.copy())
        if not self._graph.stays_on_the_gpu:
            raise RuntimeError("it copies to or from the host")
        if not arena.survey() or _count_frees(region.device) != frees:
            raise RuntimeError("its memory did not stay in place")
        self._generation = arena.generation

    def _record(self, region: Region, code: Boxed, inputs: list[Any]) -> None:
        staged: list[torch.Tensor] = []
        torch_library().scratch(1)  # so that the arena has some memory, even if the code needs none
        for place in region.copied:
            given = inputs[place]
            memory = torch_library().scratch(span(given) * given.itemsize)
            staged.append(borrowed(memory.data_ptr(), span(given), given.dtype, region.device))
            inputs[place] = given.new_empty(0).set_(memory.untyped_storage(), 0, given.shape, given.stride())
        arena, outputs = self._arena, list[Any]()
        self._graph = CudaGraph(arena.device, lambda _: outputs.extend(code(inputs.copy())), arena.stream.cuda_stream)
        self._staging = Copier(staged, arena.move)
        self._results = Results(region, inputs, outputs, region.copied, arena.move)

    @property
    def holds(self) -> bool:
        return self._generation == self._arena.generation

    def replay(self, inputs: list[Any]) -> list[Any] | None:
        """Run it on the arena's caller's stream. None, with nothing done, if the arena is busy or has lost memory."""
        arena = self._arena
        if arena.is_lent or not self.holds or not arena.lock.acquire(timeout=_LONGEST_WAIT_S):
            return None
        try:
            # First, so that the arena's memory can still make room for them.
            copies = self._results.allocate(torch_library().empty)
            if arena.is_lent or not (held := arena.hold()) or not self.holds:
                return None
            self._staging.fill_from([*map(inputs.__getitem__, self._copied)])
            self._graph.launch(arena.caller_address)
            return _taken(self._results, inputs, copies, arena, held)
        finally:
            arena.lock.release()


def launch_inside(arena: Arena, region: Region, code: Boxed, inputs: list[Any]) -> list[Any]:
    """Launch the code's kernels one by one, in the arena's memory. The caller has its lock."""
    held = list(arena.run(lambda: code(inputs.copy())))
    results = Results(region, inputs, held, (), arena.move)
    return _taken(results, inputs, results.allocate(torch_library().empty), arena, held)


def _taken(results: Results, inputs: list[Any], copies: list[torch.Tensor], arena: Arena, held: list[Any]) -> list[Any]:
    """A run's outputs, for its caller. `held` keeps their memory, and is released or lent."""
    outputs, lent = results.take(inputs, copies)
    if lent is None:
        arena.release(held)
    else:
        arena.lend(held, lent)
    inputs.clear()
    return outputs


def _count_frees(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["num_device_free"]


@contextlib.contextmanager
def _no_waits_for_the_device() -> Iterator[None]:
    """Make other threads' `torch.cuda.synchronize()` wait, since CUDA refuses it while any stream is being captured."""

    def later(wait: Callable[..., None], *arguments: Any) -> None:
        with _capturing:
            wait(*arguments)

    with _capturing, private.device_waits_through(later):
        yield
