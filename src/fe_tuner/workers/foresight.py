"""Compiles the Triton kernels of a batch's later searches while the GPU runs the earlier ones."""

import contextlib
import functools
import threading
from concurrent.futures import Future
from typing import Any, cast

from ..candidates import all_sources
from ..candidates.forms.fusion import split_program
from ..hardware import Gpu
from ..ops import Graph
from ..ops.kernel import Kernel
from ..program import CudnnStep, Program, framed
from ..search.bench import Bench
from ..search.options import Options
from ..search.search import first_to_try
from . import triton_pool

_USUAL_PLANS = [CudnnStep(engine) for engine in range(4)]


class Foresight:
    def __init__(self) -> None:
        self._started: list[Future[Any]] = []
        self._lock, self._is_stopped = threading.RLock(), False

    def expect(self, graph: Graph, options: Options, gpu: Gpu) -> None:
        """Begin to compile for a search. Even its candidates are listed elsewhere, so that this process stays free."""

        def compile_them(listing: Future[Any]) -> None:
            with self._lock:
                if not self._is_stopped and (kernels := listing.result()):
                    self._started += triton_pool.start(kernels, gpu.capability, triton_pool.LATER_SEARCH)

        with self._lock:
            if not self._is_stopped:
                job = functools.partial(likely_kernels, graph, options, gpu)
                self._started.append(listing := triton_pool.pool().submit(job, triton_pool.LATER_SEARCH))
                listing.add_done_callback(compile_them)

    def stop(self) -> None:
        """Drop what has not begun."""
        with self._lock:
            self._is_stopped = True
        for future in self._started:
            future.cancel()


class _UsualLists:
    """The part of a Bench that lists plans, with no cuDNN: every graph has a few."""

    def __init__(self, graph: Graph, gpu: Gpu) -> None:
        self._graph, self._gpu = graph, gpu

    def gpu(self) -> Gpu:
        return self._gpu

    def candidates(self) -> list[Program]:
        if not (plain := self._graph.plain).is_in_cudnn:
            return []
        program = split_program(self._graph) or framed(self._graph, Program.plain(plain, CudnnStep(0)))
        return list(map(program.with_plan, _USUAL_PLANS))

    def listed(self, inner: Graph) -> list[CudnnStep]:
        return _USUAL_PLANS


def likely_kernels(graph: Graph, options: Options, gpu: Gpu) -> list[Kernel]:
    """The kernels of the candidates that a search will try."""
    options = options._replace(limit=0) if options.search == "deep" else options
    with contextlib.suppress(Exception):  # the search will say so
        programs = first_to_try(cast(Bench, _UsualLists(graph, gpu)), graph, options, all_sources())
        return [kernel for program in programs for kernel in program.kernels_to_compile(graph)]
    return []
