"""The Bench that runs on the GPU."""

import contextlib
import functools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import NoPlanError, SetupError
from ..forms.program import Program
from ..ops import Graph, describe
from ..search.bench import Built, Trial
from ..search.options import Options
from .checker import AgreementChecker, Checker, ReferenceChecker
from .device import Device
from .executor import Executable
from .memory import GpuMemory
from .planner import Failure, GraphPlanner, Planner, UserPlanner, brief, deserialize
from .timer import burst_lengths, timer

log = logging.getLogger("fe_tuner")

# Freeing GPU memory is slow, so this much is kept for the next search.
_KEPT_BYTES = 512 * 2**20


class GpuBench(ABC):
    def __init__(self, planner: Planner, given: Mapping[str, Any]) -> None:
        self._started = time.perf_counter()
        self._planner, self._device = planner, planner.device
        self._listed = planner.listed()
        self._memory = GpuMemory(planner.graph.inputs + planner.graph.outputs, given)
        self._executables: dict[Program, Executable] = {}
        self._bursts: dict[Program, int] = {}
        self._checker = self._prepare()

    @abstractmethod
    def _prepare(self) -> Checker:
        """Fill the inputs, and make their checker."""

    @abstractmethod
    def finish(self, program: Program) -> Built: ...

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def candidates(self) -> list[Program]:
        return self._listed

    def stress(self, program: Program) -> Trial | None:
        return None

    def check(self, program: Program) -> Trial:
        try:
            self._executables[program] = self._planner.build(program)
        except Failure as failure:
            return failure.trial(program)
        return self._verify(program, self._executables[program], self._checker)

    def _verify(self, program: Program, executable: Executable, checker: Checker) -> Trial:
        try:
            trial = Trial(str(program), "ok", error=checker.verify(executable))
        except Failure as failure:
            trial = failure.trial(program)
        except MemoryError:
            trial = Trial(str(program), "memory", "the GPU has too little free memory for its workspace")
        except (self._device.cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            try:
                self._device.stream.synchronize()
            except RuntimeError:
                raise SetupError(
                    f"{program} broke this process's CUDA context while tuning "
                    f"{describe(self._planner.graph.problem)}: {brief(error)}. Restart the process"
                ) from error
            trial = Trial(str(program), "run", brief(error))
        return trial._replace(workspace_bytes=executable.workspace_bytes)

    def time(self, programs: Sequence[Program], rounds: int) -> list[list[float]]:
        executables = [self._executables[program] for program in programs]
        workspace = self._device.cupy.cuda.alloc(max(executable.workspace_bytes for executable in executables))
        place = (self._memory.addresses, workspace.ptr, self._device.stream.ptr)
        calls = [functools.partial(executable.run, *place) for executable in executables]
        if not all(program in self._bursts for program in programs):
            singles = timer(self._device).time(calls, [1] * len(calls), 1)
            self._bursts.update(zip(programs, burst_lengths([time for [time] in singles])))
            if rounds == 1 and all(self._bursts[program] == 1 for program in programs):
                return singles
        return timer(self._device).time(calls, [self._bursts[program] for program in programs], rounds)


class GraphBench(GpuBench):
    _planner: GraphPlanner

    def _prepare(self) -> Checker:
        self._planner.graph.fill_inputs(self._memory)
        return ReferenceChecker(self._planner.graph, self._memory, self._planner.restrictions.tf32)

    @functools.cached_property
    def _hard_checker(self) -> Checker | None:
        graph = self._planner.graph
        if not graph.has_hard_inputs:
            return None
        memory = GpuMemory(graph.inputs + graph.outputs)
        graph.fill_inputs(memory, hard=True)
        return ReferenceChecker(graph, memory, self._planner.restrictions.tf32)

    def stress(self, program: Program) -> Trial | None:
        checker = self._hard_checker
        return self._verify(program, self._executables[program], checker) if checker else None

    def finish(self, program: Program) -> Built:
        planner, graph = self._planner, self._planner.graph
        blobs = self._checked_blobs(program)
        allowed = planner.restrictions
        # Attention's backward pass has no note that tells; only the request makes it deterministic.
        noted = not allowed.deterministic and graph.op != "sdpa_backward"
        deterministic = planner.lacks_note(program, "NONDETERMINISTIC") if noted else allowed.deterministic
        tf32 = graph.can_use_tf32 and allowed.tf32 and not planner.lacks_note(program, "TENSOR_CORE")
        workspace_bytes = self._executables[program].workspace_bytes
        needs = allowed._replace(
            max_workspace=workspace_bytes, deterministic=deterministic, tf32=tf32, forms=False, constant_weights=False
        )
        return Built(blobs, needs, "reference")

    def _checked_blobs(self, program: Program) -> tuple[bytes, ...]:
        """What is served is the serialized plan, so that is checked too."""
        try:
            blobs = self._planner.serialize(program)
            loaded = deserialize(self._planner.graph, self._device, program, blobs)
            reason = self._verify(program, loaded, self._checker).reason
        except (self._device.cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            reason = brief(error)
        if not reason:
            return blobs
        log.info("%s does not survive serialization (%s), so every load will rebuild it", program, reason)
        return (b"",) * len(program.steps)


class UserBench(GpuBench):
    _planner: UserPlanner
    _checker: AgreementChecker

    def _prepare(self) -> Checker:
        graph = self._planner.graph
        graph.fill_inputs(self._memory)
        return AgreementChecker(graph, self._memory, self._planner.restrictions.tf32, self._witnesses())

    def _witnesses(self) -> Iterator[Executable]:
        """Different engines come first, since two settings of one engine may share a fault."""
        first_of_engine = {program.steps[0][0]: program for program in reversed(self._listed)}.values()
        for program in sorted(self._listed, key=lambda program: program not in first_of_engine):
            with contextlib.suppress(Failure):
                yield self._planner.build(program)

    def finish(self, program: Program) -> Built:
        allowed = self._planner.restrictions
        needs = allowed._replace(
            max_workspace=self._executables[program].workspace_bytes,
            tf32=allowed.tf32 and self._planner.graph.can_use_tf32,
            forms=False,
            constant_weights=False,
        )
        return Built((b"",), needs, "agreement" if self._checker.has_agreement else "none")


@functools.cache
def _pool(device: Device) -> Any:
    return device.cupy.cuda.MemoryPool()


@contextlib.contextmanager
def workbench(device: Device) -> Iterator[None]:
    """Work alone on the device's own stream, with memory that is not the caller's."""
    cuda, pool = device.cupy.cuda, _pool(device)
    with device.current(), device.tuning_lock, device.stream, cuda.using_allocator(pool.malloc):
        cuda.runtime.deviceSynchronize()  # the user's inputs may still be in the making
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # a broken context has been reported already
                device.stream.synchronize()
                if pool.total_bytes() > _KEPT_BYTES:
                    pool.free_all_blocks()


@contextlib.contextmanager
def open_bench(planner: Planner, given: Mapping[str, Any]) -> Iterator[GpuBench]:
    with workbench(planner.device):
        bench = None
        try:
            bench = (UserBench if isinstance(planner, UserPlanner) else GraphBench)(planner, given)
            yield bench
        except MemoryError as error:
            raise NoPlanError(f"too little GPU memory to tune {describe(planner.graph.problem)}: {error}") from None
        finally:
            if bench:
                vars(bench).clear()  # frees the buffers now, while the pool can still give them back


def open_graph_bench(
    device: Device, graph: Graph, options: Options, given: Mapping[str, Any] | None = None
) -> contextlib.AbstractContextManager[GpuBench]:
    return open_bench(GraphPlanner(graph, device, options.restrictions), given or {})
