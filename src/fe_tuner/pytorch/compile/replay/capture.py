"""One CUDA graph of a region, for one set of sizes and of fixed addresses."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from ....gpu.runtime.arrays import torch_library
from ....gpu.runtime.cuda_graphs import CudaGraph
from ... import private
from ..addresses import borrowed, span
from ..constants import Boxed
from .arena import Arena
from .copies import Copier
from .loans import Lender
from .region import Region
from .results import Inputs, Results

_LONGEST_WAIT_S = 0.02  # for another thread, which may be finding plans for a new size
_capturing = threading.RLock()


class _Recording:
    """The graph, with the copies into it and out of it. It empties `inputs`, and adds the code's `outputs`."""

    def __init__(self, region: Region, code: Boxed, inputs: list[Any], arena: Arena, outputs: list[Any]) -> None:
        self._arena, self._copied = arena, region.copied
        with arena.device.lock, _no_waits_for_the_device(), torch.cuda.stream(arena.stream):
            torch_library().scratch(1)  # so that the arena has some memory, even if the code needs none
            self._staging = Copier([_stage(inputs, place) for place in region.copied], arena.move)
            kept = _kept(region, inputs)
            self._graph = CudaGraph(arena.device, lambda _: outputs.extend(code(inputs)), arena.stream.cuda_stream)
            self.results = Results(region, kept, outputs, region.copied, arena.move)
        if not self._graph.stays_on_the_gpu:
            raise RuntimeError("it copies to or from the host")

    def launch(self, inputs: list[Any]) -> None:
        self._staging.fill_from([*map(inputs.__getitem__, self._copied)])
        self._graph.launch(self._arena.caller_address)


class BackwardCapture:
    """A backward pass that overwrites what its forward pass has saved. It runs while that has the arena on loan."""

    def __init__(
        self, key: Hashable, region: Region, code: Boxed, inputs: list[Any], arena: Arena, saved: dict[int, int]
    ) -> None:
        """`saved` has the place of the forward pass's output, by that of each input that is one."""
        self.key, self.used_at = key, 0
        self._recording = _Recording(region.freeing_its_inputs(), code, inputs, arena, [])
        self._arena, self._saved = arena, saved
        self._lender: Lender | None = None
        self._lent: list[int] = []

    def borrow_from(self, lender: Lender | None) -> None:
        """Give the forward pass's tensors back to their lender after each replay, if all of them come here."""
        inputs = {output: place for place, output in self._saved.items()}
        if lender and inputs.keys() >= {*lender.places}:
            self._lender, self._lent = lender, [inputs[output] for output in lender.places]

    def replay(self, inputs: list[Any]) -> list[Any]:
        results = self._recording.results
        copies = results.allocate(torch_library().empty)
        self._recording.launch(inputs)
        outputs, _ = results.take(inputs, copies)
        lent = [*map(inputs.__getitem__, self._lent)]
        inputs.clear()
        if self._lender and self._lender.take_back(lent):
            self._arena.call_in()
        return outputs


CaptureBackward = Callable[[list[Any], Arena], BackwardCapture]  # takes the forward pass's outputs, and empties them


class Capture:
    """Captures the code without running it. Raises RuntimeError if it cannot. The caller has the arena's lock."""

    def __init__(
        self, region: Region, code: Boxed, inputs: list[Any], arena: Arena, capture_backward: CaptureBackward | None
    ) -> None:
        self._arena, self.used_at = arena, 0
        frees, outputs = _count_frees(region.device), list[Any]()
        self._recording = _Recording(region, code, inputs.copy(), arena, outputs)
        self._backward = capture_backward and capture_backward(outputs, arena)
        outputs.clear()
        if self._backward:
            self._backward.borrow_from(self._recording.results.lender)
        if not arena.survey() or _count_frees(region.device) != frees:
            raise RuntimeError("its memory did not stay in place")
        self._generation = arena.generation

    @property
    def holds(self) -> bool:
        return self._generation == self._arena.generation

    def replay(self, inputs: list[Any]) -> list[Any] | None:
        """Run it on the arena's caller's stream. None, with nothing done, if the arena is busy or has lost memory."""
        arena, results = self._arena, self._recording.results
        if arena.is_lent or not self.holds or not arena.lock.acquire(timeout=_LONGEST_WAIT_S):
            return None
        try:
            # First, so that the arena's memory can still make room for them.
            copies = results.allocate(torch_library().empty)
            if arena.is_lent or not (held := arena.hold()) or not self.holds:
                return None
            self._recording.launch(inputs)
            outputs, lent = results.take(inputs, copies)
            arena.lend_or_free(held, lent, self._backward)
            inputs.clear()
            return outputs
        finally:
            arena.lock.release()


def launch_inside(arena: Arena, region: Region, code: Boxed, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """Launch the code's kernels one by one, in the arena's memory. The caller has its lock.

    Returns the caller's outputs, and a list that holds the code's own for as long as the arena is lent.
    """
    kept = _kept(region, inputs)
    held = list(arena.run(lambda: code(inputs)))
    results = Results(region, kept, held, (), arena.move)
    outputs, lent = results.take(kept, results.allocate(torch_library().empty))
    arena.lend_or_free(held, lent, None)
    return outputs, held


def _stage(inputs: list[Any], place: int) -> torch.Tensor:
    """Replace an input by one like it in new memory. Returns a vector on that memory, which does not keep it."""
    given = inputs[place]
    memory = torch_library().scratch(span(given) * given.itemsize)
    inputs[place] = given.new_empty(0).set_(memory.untyped_storage(), 0, given.shape, given.stride())
    return borrowed(memory.data_ptr(), span(given), given.dtype, given.device)


def _kept(region: Region, inputs: list[Any]) -> Inputs:
    return {place: inputs[place] for place in (*region.fixed, *region.copied)}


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
