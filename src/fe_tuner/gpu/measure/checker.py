"""Decides whether one run of a candidate gave the right result."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...ops import Graph
from ...ops.differences import disputed, is_complete
from ...ops.missing_data import Gap
from ...ops.pygraph import UserGraph
from ...ops.references import gaps, reference
from ...ops.sampling import SAMPLE_ELEMENTS, Expected, sample, tolerance
from ...ops.tensor import DTYPES, Tensor
from ..runtime.executor import Executable
from ..runtime.planner import Failure
from .kernels import GUARD_BYTES
from .memory import GpuMemory, Guarded
from .watch import Watch


def guarded_run(
    executable: Executable, memory: GpuMemory, outputs: Sequence[Tensor], watch: Watch, margin: int = 0
) -> list[int]:
    """Run once on outputs and a workspace full of NaN. Returns how many elements of each output are not finite.

    `margin` more bytes of NaN lie on each side of the workspace, before its guard bands, which are finite.
    """
    xp = memory.xp
    workspace = Guarded(executable.workspace_bytes + 2 * margin)
    watched = [*((memory.buffers[tensor.name], tensor) for tensor in outputs), (workspace, None)]
    for buffer, _ in watched:
        buffer.poison()
    _run(executable, memory, workspace.ptr + margin, watch)
    counters = xp.zeros((len(watched), 2), dtype=np.uint64)
    for row, (buffer, tensor) in enumerate(watched):
        buffer.scan(tensor, counters.data.ptr + 16 * row)
    counts = counters.tolist()
    for (buffer, tensor), (changed, _) in zip(watched, counts):
        name = tensor.name if tensor else "its workspace"
        if changed:
            raise Failure("overrun", f"it wrote {changed} bytes outside {name}")
        if written := buffer.written_gaps():
            raise Failure("overrun", f"it wrote {written} elements in the gaps of {name}")
    return [bad for _, bad in counts[:-1]]


def reads_past_its_workspace(
    executable: Executable, memory: GpuMemory, outputs: Sequence[Tensor], watch: Watch
) -> bool:
    """Whether NaN round the workspace reaches the outputs, as it would if the plan multiplied what it found by zero."""
    bad = executable.workspace_bytes and sum(guarded_run(executable, memory, outputs, watch, GUARD_BYTES))
    return bad > 0 and bad > sum(guarded_run(executable, memory, outputs, watch))


def _run(executable: Executable, memory: GpuMemory, workspace: int, watch: Watch) -> None:
    cuda = memory.xp.cuda
    stream, start, stop = cuda.get_current_stream(), cuda.Event(), cuda.Event()

    def launch() -> None:
        start.record()
        executable.run(memory.addresses, workspace, stream.ptr)
        stop.record()

    def wait() -> float:
        stop.synchronize()
        return 1000 * cuda.get_elapsed_time(start, stop)

    stream.synchronize()  # the reference may still be in the making
    watch.run(launch, wait)


class Checker(Protocol):
    def verify(self, executable: Executable, watch: Watch) -> float | None:
        """Returns the error, or raises Failure."""


def _judge(name: str, error: float, allowed: float, against: str) -> float:
    if not error <= allowed:
        digits = next((n for n in range(3, 17) if f"{error:.{n}g}" != f"{allowed:.{n}g}"), 17)  # to tell them apart
        found, explained = f"{error:.{digits}g}", f"{allowed:.{digits}g}"
        reason = f"{name} differs from {against} by {found} of its scale, where rounding explains {explained}"
        raise Failure("wrong", reason, error if math.isfinite(error) else None)
    return error


class ReferenceChecker:
    """Checks against float64 arithmetic that does not go through cuDNN."""

    def __init__(self, graph: Graph, memory: GpuMemory, tf32: bool) -> None:
        self._graph, self._outputs, self._memory, self._tf32 = graph, graph.outputs, memory, tf32
        self._expected = reference(graph, memory, tf32)

    def verify(self, executable: Executable, watch: Watch) -> float:
        for tensor, bad in zip(self._outputs, guarded_run(executable, self._memory, self._outputs, watch)):
            if bad and self._graph.has_finite_results:
                count = math.prod(tensor.shape)
                raise Failure("wrong", f"{bad} of the {count} elements of {tensor.name} are unwritten or not finite")
        return self._error(self._expected)

    def _error(self, references: Iterable[Expected]) -> float:
        errors = (
            _judge(expected.tensor.name, expected.error(self._memory), expected.tolerance, "the float64 reference")
            for expected in references
        )
        return max(errors, default=0.0)

    def verify_the_rest(self, witnesses: Iterable[Executable]) -> None:
        """Check all that the last run wrote: against the first witness that runs, and where they differ in float64."""
        if is_complete(self._expected):
            return
        with contextlib.suppress(MemoryError):
            self._error(disputed(self._graph, self._expected, self._memory, self._result_of(witnesses), self._tf32))
            return
        # With no second result, it needs no more memory than the sample did.
        self._error(disputed(self._graph, self._expected, self._memory, None, self._tf32))

    def _result_of(self, witnesses: Iterable[Executable]) -> GpuMemory | None:
        inputs = {tensor.name: address for tensor, address in zip(self._graph.inputs, self._memory.addresses)}
        for executable in witnesses:
            with contextlib.suppress(Failure, MemoryError):
                memory = GpuMemory(self._graph.inputs + self._outputs, inputs)
                if not any(guarded_run(executable, memory, self._outputs, Watch())):
                    return memory
        return None


class Spread(Failure):
    """An Inf or NaN has reached outputs that do not depend on it."""


class MissingDataChecker:
    """Checks that an Inf or NaN reaches the outputs that depend on it, and no others. It writes to the inputs."""

    def __init__(self, graph: Graph, memory: GpuMemory) -> None:
        self._outputs, self._memory, self._gaps = graph.outputs, memory, list(gaps(graph, memory))
        self._is_finite_otherwise = graph.has_finite_results

    def verify(self, executable: Executable, watch: Watch) -> None:
        """Raises Spread only if nothing else is wrong, since mending cannot bring back what a plan has lost."""
        spread = None
        for gap in self._gaps:
            subject = f"{'a NaN' if math.isnan(gap.value) else 'an Inf'} in {gap.tensor.name}"
            anyway = 0 if self._is_finite_otherwise else self._count(gap, executable, watch)[0]
            with self._planted(gap):
                others, own = self._count(gap, executable, watch)
            if own < gap.fewest:
                lost = gap.dependents - own
                raise Failure("wrong", f"{subject} leaves a number in {lost} of the outputs that depend on it")
            if others > anyway:
                spread = Spread("wrong", f"{subject} reaches {others - anyway} outputs that do not depend on it")
        if spread:
            raise spread

    @contextlib.contextmanager
    def _planted(self, gap: Gap) -> Iterator[None]:
        memory, index = self._memory, np.ix_(*gap.axes)
        before = memory.read(gap.tensor, *index)
        memory.write(gap.tensor, before * 0.0 + gap.value, *index)
        try:
            yield
        finally:
            memory.write(gap.tensor, before, *index)

    def _count(self, gap: Gap, executable: Executable, watch: Watch) -> tuple[int, int]:
        """Run it, and count what is not finite: all that is outside the gap's reach, and the first output's within."""
        memory, within = self._memory, []
        bad = sum(guarded_run(executable, memory, self._outputs, watch))
        for output in self._outputs if gap.dependents else ():
            zeros = memory.read(output, *np.ix_(*gap.reached_in(output))) * 0.0
            within.append(int(memory.xp.where(zeros == 0.0, 0.0, 1.0).sum()))
        return bad - sum(within), sum(within[:1])


class _Snapshot(NamedTuple):
    bad: list[int]
    samples: list[Any]


class AgreementChecker:
    """Checks against the first result on which two plans agree. A single plan cannot be checked."""

    def __init__(self, graph: UserGraph, memory: GpuMemory, tf32: bool, witnesses: Iterable[Executable]) -> None:
        self._outputs, self._memory = graph.outputs, memory
        self._indices = [np.ix_(*sample(tensor.shape, SAMPLE_ELEMENTS)) for tensor in graph.outputs]
        # The coarsest type anywhere in the graph sets the tolerance. FP8 operands are exact, but their products not.
        coarsest = max((t.dtype for t in graph.inputs + graph.outputs), key=lambda dtype: DTYPES[dtype].rounding)
        self._allowed = min(0.2, tolerance(coarsest, max(tensor.span for tensor in graph.inputs), tf32))
        self._agreed: _Snapshot | None = None
        self._results = 0
        self._find_agreement(witnesses)

    @property
    def has_agreement(self) -> bool:
        return self._agreed is not None

    def _find_agreement(self, witnesses: Iterable[Executable]) -> None:
        seen: list[_Snapshot] = []
        for executable in witnesses:
            try:
                snapshot = self._snapshot(executable, Watch())
            except (Failure, RuntimeError, MemoryError):  # reported when its turn as a candidate comes
                continue
            for earlier in seen:
                try:
                    self._compare(snapshot, earlier)
                except Failure:
                    continue
                self._agreed = earlier
                return
            seen.append(snapshot)
            self._results = len(seen)

    def _snapshot(self, executable: Executable, watch: Watch) -> _Snapshot:
        bad = guarded_run(executable, self._memory, self._outputs, watch)
        for tensor, count in zip(self._outputs, bad):
            if count == tensor.span:
                raise Failure("wrong", f"all of {tensor.name} is unwritten or not finite")
        xp = self._memory.xp
        samples = [self._memory.read(tensor, *index) for tensor, index in zip(self._outputs, self._indices)]
        return _Snapshot(bad, [xp.where(xp.isfinite(values), values, 0.0) for values in samples])

    def _compare(self, snapshot: _Snapshot, other: _Snapshot) -> float:
        errors = []
        for tensor, bad, other_bad, found, values in zip(
            self._outputs, snapshot.bad, other.bad, snapshot.samples, other.samples
        ):
            # Padded and strided outputs have gaps, so only more gaps than another plan leaves are a fault.
            if bad > other_bad:
                raise Failure("wrong", f"{bad - other_bad} more elements of {tensor.name} are unwritten or not finite")
            size = abs(values)
            floor = float(size.mean()) + float(size.max()) / 8 + (DTYPES[tensor.dtype].smallest_normal or 1.0)
            error = float((abs(found - values) / (size + floor)).max())
            errors.append(_judge(tensor.name, error, self._allowed, "the other plans' result"))
        return max(errors)

    def verify(self, executable: Executable, watch: Watch) -> float | None:
        snapshot = self._snapshot(executable, watch)
        if self._agreed:
            return self._compare(snapshot, self._agreed)
        if self._results > 1:
            raise Failure("wrong", "no two plans agree on the result")
        return None
