"""The Bench that runs on the GPU."""

import contextlib
import functools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...errors import NoPlanError, SetupError
from ...hardware import Gpu
from ...ops import Graph, describe
from ...ops.kernel import Kernel
from ...ops.references import fill_inputs
from ...program import CudnnStep, Program
from ...search.bench import Built, Engine, Trial
from ...search.options import Options, Restrictions
from ..runtime.catalog import Exported, brief
from ..runtime.compiler import compile_ahead, compile_kernel
from ..runtime.cuda_graphs import CudaGraph, Work
from ..runtime.executor import Executable
from ..runtime.planner import Failure, GraphPlanner, Planner, UserPlanner, deserialize
from ..runtime.step_kernels import kernel_launch
from ..system.device import Device
from .checker import AgreementChecker, Checker, MissingDataChecker, ReferenceChecker, Spread, reads_past_its_workspace
from .early_reads import reads_early
from .inputs import can_be_random
from .memory import GpuMemory
from .timer import burst_lengths, timer
from .watch import Watch

log = logging.getLogger("fe_tuner")

# Freeing GPU memory is slow, so this much is kept for the next search.
_KEPT_BYTES = 512 * 2**20
# A short kernel's time matters most in a CUDA graph: called from Python, it mostly waits for the host.
_SHARE_OF_THE_GRAPH = 0.7
_FIRST_LISTED = 4  # that may run as a witness without a check. Later ones can take minutes

Verify = Callable[[Executable, Watch], float | None]  # returns the error, or raises Failure


class GpuBench(ABC):
    def __init__(self, planner: Planner, options: Options, given: Mapping[str, Any]) -> None:
        self._started, self._given = time.perf_counter(), given  # keeps the user's inputs alive
        self._planner, self._device, self._cold = planner, planner.device, options.cold_l2
        self._listed = planner.listed()
        self._memory = GpuMemory(planner.graph.inputs + planner.graph.outputs, given)
        self._executables: dict[Program, Executable] = {}
        self._single_us: dict[Program, float] = {}
        self._checker = self._make_checker()

    @abstractmethod
    def _make_checker(self) -> Checker: ...

    @abstractmethod
    def finish(self, program: Program) -> Built | Trial: ...

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def candidates(self) -> list[Program]:
        return self._listed

    def stress(self, program: Program) -> Trial | None:
        return None

    def _executable(self, program: Program) -> Executable:
        if program not in self._executables:
            self._executables[program] = self._planner.build(program)
        return self._executables[program]

    def _served(self, program: Program) -> Executable:
        return self._executable(program)

    def check(self, program: Program, patience_s: float = math.inf) -> Trial:
        try:
            executable = self._executable(program)
        except Failure as failure:
            return failure.trial(program)
        return self._verify(program, executable, self._checker.verify, patience_s)

    def _verify(self, program: Program, executable: Executable, verify: Verify, patience_s: float = math.inf) -> Trial:
        watch = Watch(patience_s)
        try:
            trial = Trial(str(program), "ok", error=verify(executable, watch))
            if watch.slow_us:
                trial = trial._replace(time_us=watch.slow_us, samples=1)
        except Failure as failure:
            trial = failure.trial(program)
        except MemoryError:
            trial = Trial(str(program), "memory", "the GPU has too little free memory for its workspace")
        except self._device.faults as error:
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
        executables = list(map(self._served, programs))
        alloc, addresses, stream = self._device.cupy.cuda.alloc, self._memory.addresses, self._device.stream.ptr
        workspace = alloc(max(executable.workspace_bytes for executable in executables))
        weights = [alloc(executable.weights_bytes) for executable in executables]
        runs = []
        for executable, prepared in zip(executables, weights):
            if executable.weights_bytes:
                executable.prepare_weights(addresses, prepared.ptr, stream)
            runs.append(functools.partial(executable.run, addresses, workspace.ptr, weights=prepared.ptr))

        calls, clock = list(map(self._on_current_stream, runs)), timer(self._device)
        singles = None
        if not all(program in self._single_us for program in programs):
            singles = clock.time(calls, [1] * len(calls), 1, self._cold)
            self._single_us.update((program, time) for program, [time] in zip(programs, singles))
        bursts = burst_lengths([self._single_us[program] for program in programs])
        if max(bursts) == 1 or self._cold:
            return singles if singles and rounds == 1 else clock.time(calls, [1] * len(calls), rounds, self._cold)
        if rounds > 1:
            with contextlib.suppress(RuntimeError):  # one of them cannot be captured
                return self._time_both_ways(runs, bursts, rounds)
        return clock.time(calls, bursts, rounds)

    def _on_current_stream(self, run: Work) -> Callable[[], object]:
        return lambda: run(self._device.cupy.cuda.get_current_stream().ptr)

    def _time_both_ways(self, runs: Sequence[Work], bursts: list[int], rounds: int) -> list[list[float]]:
        """A blend of a plan's time as it is served and in a model's CUDA graph, where a kernel can cost 1 µs less."""
        clock, close = timer(self._device), [place for place, burst in enumerate(bursts) if burst > 1]
        graphs = {place: CudaGraph(self._device, runs[place]) for place in close}
        served = [graphs[n].launch if n in graphs and graphs[n].saves_gpu_time else run for n, run in enumerate(runs)]
        times = clock.time(list(map(self._on_current_stream, served)), bursts, rounds)
        calls = [self._on_current_stream(runs[place]) for place in close]
        for place, captured in zip(close, clock.time_captured(calls, [bursts[place] for place in close], rounds)):
            times[place] = [one + _SHARE_OF_THE_GRAPH * (other - one) for one, other in zip(times[place], captured)]
        return times


class GraphBench(GpuBench):
    _planner: GraphPlanner
    _checker: ReferenceChecker

    def __init__(self, planner: Planner, options: Options, given: Mapping[str, Any]) -> None:
        super().__init__(planner, options, given)
        self._amended: dict[Program, tuple[Program, Executable]] = {}  # with the kernels that checks have added
        self._quick: list[Program] = []  # those that passed, and were not slow

    def _make_checker(self) -> Checker:
        fill_inputs(self._planner.graph, self._memory)
        return ReferenceChecker(self._planner.graph, self._memory, self._planner.restrictions.tf32)

    def gpu(self) -> Gpu:
        return self._device.platform.gpu

    def listed(self, inner: Graph) -> list[CudnnStep]:
        try:
            return self._planner.catalog(inner).listed()
        except NoPlanError:
            return []

    def engines(self, inner: Graph | None) -> list[Engine]:
        try:
            return self._planner.catalog(inner).engines()
        except NoPlanError:
            return []

    def adopt(self, step: CudnnStep, precompiled: Exported | str) -> None:
        self._planner.precompiled[step] = precompiled

    def compile_ahead(self, kernels: Sequence[Kernel]) -> None:
        compile_ahead(kernels, self._device.platform.gpu.capability)

    @functools.cached_property
    def _hard_memory(self) -> GpuMemory:
        graph = self._planner.graph
        fill_inputs(graph, memory := GpuMemory(graph.inputs + graph.outputs), hard=True)
        return memory

    @functools.cached_property
    def _hard_checker(self) -> ReferenceChecker:
        return ReferenceChecker(self._planner.graph, self._hard_memory, self._planner.restrictions.tf32)

    @functools.cached_property
    def _missing_data(self) -> MissingDataChecker:
        return MissingDataChecker(self._planner.graph, self._own_memory)

    @property
    def _own_memory(self) -> GpuMemory:
        return self._hard_memory if self._given else self._memory

    def check(self, program: Program, patience_s: float = math.inf) -> Trial:
        """The result is checked before any mending, which would hide outputs that were never written."""
        trial = super().check(program, patience_s)
        if trial.outcome != "ok" or trial.time_us:  # a slow one meets missing data only if it wins
            return trial
        found = self._verify(program, self._executable(program), functools.partial(self._amend_if_needed, program))
        if found.outcome != "ok":
            return found
        self._quick.append(program)
        return trial

    def _amend_if_needed(self, program: Program, executable: Executable, watch: Watch) -> None:
        graph, spread = self._planner.graph, "its filter gains zeros" * program.spreads_nonfinite
        if reads_past_its_workspace(executable, self._own_memory, graph.outputs, watch):
            raise Failure("wrong", "its result depends on what lies round its workspace")
        try:
            self._missing_data.verify(executable, watch)
        except Spread as found:
            spread = str(found)
        is_early = reads_early(graph, program, executable, self._own_memory, watch)
        try:
            amended = program.amended(graph, bool(spread), is_early)
        except ValueError:
            raise Failure("wrong", spread) from None
        if amended.added_kernels:
            self._amended[program] = amended, self._with_added_kernels(amended, executable)

    def _with_added_kernels(self, amended: Program, executable: Executable) -> Executable:
        added = (kernel_launch(self._device, kernel, b"") for kernel in amended.added_kernels)
        launches = (*executable.launches, *added)
        return Executable(self._device, self._planner.graph, amended, launches, executable.cudnn_bytes)

    def _served(self, program: Program) -> Executable:
        return self._amended[program][1] if program in self._amended else self._executable(program)

    def stress(self, program: Program) -> Trial | None:
        return self._verify(program, self._executable(program), self._hard_checker.verify)

    def finish(self, program: Program) -> Built | Trial:
        graph, executable = self._planner.graph, self._executable(program)
        blobs, (_, deterministic, tf32) = self._planner.export(program)
        try:  # what is served is the serialized plan, so that is checked too
            executable = deserialize(graph, self._device, program, blobs)
        except self._device.faults as error:
            log.info("%s does not survive serialization (%s), so every load will rebuild it", program, brief(error))
            blobs = tuple(blob if isinstance(step, Kernel) else b"" for step, blob in zip(program.steps, blobs))
        trial = self._verify(program, executable, functools.partial(self._verify_in_full, program))
        if trial.outcome != "ok":
            return trial._replace(reason=f"in the last check, {trial.reason}")
        amended = self._amended[program][0] if program in self._amended else program
        blobs += tuple(compile_kernel(kernel, self.gpu().capability) for kernel in amended.added_kernels)
        uses = (deterministic, tf32, graph.has_forms and bool(program.form), bool(executable.weights_bytes))
        return Built(
            blobs,
            Restrictions(executable.workspace_bytes, *uses),
            "reference",
            bool(amended.mending),
            bool(amended.fence),
        )

    def _verify_in_full(self, program: Program, executable: Executable, watch: Watch) -> None:
        # The user's own inputs may be too tame, all zeros say, to show a fault.
        for checker in (self._checker, *([self._hard_checker] if self._given else [])):
            checker.verify(executable, watch)
            checker.verify_the_rest(self._witnesses(program))
        if program not in self._quick:
            self._amend_if_needed(program, executable, watch)
        if program in self._amended:
            self._missing_data.verify(self._with_added_kernels(self._amended[program][0], executable), watch)

    def _witnesses(self, program: Program) -> Iterator[Executable]:
        """Plans that share no product with the program: those that have passed, or else the next listed one."""

        def origin(each: Program) -> object:
            return each.cudnn_step.engine if each.uses_cudnn else each.source

        others = [each for each in (*self._quick, *self._listed[:_FIRST_LISTED]) if origin(each) != origin(program)]
        for other in dict.fromkeys(others):
            with contextlib.suppress(Failure):
                yield self._executable(other)


class UserBench(GpuBench):
    _planner: UserPlanner
    _checker: AgreementChecker

    def _make_checker(self) -> Checker:
        graph = self._planner.graph
        fill_inputs(graph, self._memory)
        return AgreementChecker(graph, self._memory, self._planner.restrictions.tf32, self._witnesses())

    @functools.cached_property
    def _own_memory(self) -> GpuMemory:
        """With random values in the place of those of the user's inputs that can have them."""
        graph = self._planner.graph
        kept = {tensor.name: self._given[tensor.name] for tensor in graph.inputs if not can_be_random(tensor)}
        if kept.keys() == self._given.keys():
            return self._memory
        fill_inputs(graph, memory := GpuMemory(graph.inputs + graph.outputs, kept))
        return memory

    def check(self, program: Program, patience_s: float = math.inf) -> Trial:
        """A plan that reads too early is wrong, since no fence can be put into the pygraph's own `execute`."""

        def verify(executable: Executable, watch: Watch) -> None:
            if reads_early(self._planner.graph, program, executable, self._own_memory, watch):
                raise Failure("wrong", "it reads an input before the kernel ahead of it has ended")

        trial = super().check(program, patience_s)
        found = self._verify(program, self._executable(program), verify) if trial.outcome == "ok" else trial
        return trial if found.outcome == "ok" else found

    def _witnesses(self) -> Iterator[Executable]:
        """The plans to compare, with different engines first, since two settings of one engine may share a fault."""
        first_of_engine = {program.cudnn_step.engine: program for program in reversed(self._listed)}.values()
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
        device.wait()  # the user's inputs may still be in the making
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # a broken context has been reported already
                device.stream.synchronize()
                if pool.total_bytes() > _KEPT_BYTES:
                    pool.free_all_blocks()


@contextlib.contextmanager
def open_bench(planner: Planner, options: Options, given: Mapping[str, Any]) -> Iterator[GpuBench]:
    with workbench(planner.device):
        bench = None
        try:
            bench = (UserBench if isinstance(planner, UserPlanner) else GraphBench)(planner, options, given)
            yield bench
        except MemoryError as error:
            raise NoPlanError(f"too little GPU memory to tune {describe(planner.graph.problem)}: {error}") from None
        except RuntimeError as error:
            label = describe(planner.graph.problem)
            raise SetupError(f"the GPU failed while tuning {label}: {brief(error)}. Restart the process") from error
        finally:
            if bench:
                vars(bench).clear()  # frees the buffers now, while the pool can still give them back


def open_graph_bench(
    device: Device,
    graph: Graph,
    options: Options,
    given: Mapping[str, Any] | None = None,
    precompiled: Mapping[CudnnStep, Exported | str] | None = None,
) -> contextlib.AbstractContextManager[GpuBench]:
    planner = GraphPlanner(graph, device, options.restrictions)
    planner.precompiled.update(precompiled or {})
    return open_bench(planner, options, given or {})
