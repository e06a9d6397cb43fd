"""Triton kernels are compiled once, in other processes, and ahead of the searches that need them."""

import contextlib
import functools
import os
import time

import pytest
from support import run_python

import fe_tuner
from fe_tuner.batch.local import tune_locally
from fe_tuner.batch.machines import replay_machine
from fe_tuner.batch.work import jobs_for
from fe_tuner.cache import open_store
from fe_tuner.candidates.depthwise import direct_programs
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.gpu.runtime import kernel_cache
from fe_tuner.hardware import Gpu
from fe_tuner.search.options import Options
from fe_tuner.workers import triton_pool
from fe_tuner.workers.foresight import Foresight, likely_kernels
from fe_tuner.workers.pool import ProcessPool
from fe_tuner.workers.process import running_workers
from fe_tuner.workload.expand import Item

pytest.importorskip("triton")

H100 = Gpu("H100", "9.0", 132)
FUSED = fe_tuner.conv((2, 8, 9, 9), (8, 8, 1, 1), bias=True, layout="nhwc")


@pytest.fixture(autouse=True)
def no_kernels_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    pool = ProcessPool(1, int, uses_gpu=False)
    monkeypatch.setattr(triton_pool, "pool", lambda: pool)
    monkeypatch.setattr(triton_pool, "_under_way", {})
    yield
    pool.stop_idle()


class LooksOnDisk:
    def __init__(self):
        self.started = time.perf_counter()

    def gpu(self):
        return H100

    def compile_ahead(self, kernels):
        assert not kernels

    def check(self, program, patience_s):
        return [kernel_cache.has(kernel.source, "9.0") for kernel in program.kernels]

    def elapsed(self):
        return time.perf_counter() - self.started


def test_a_check_finds_its_kernels_compiled_and_the_budget_does_not_pay():
    program, inner, workers = split_program(FUSED), LooksOnDisk(), running_workers()
    with triton_pool.with_triton_pool(contextlib.nullcontext(inner), FUSED) as bench:
        assert bench.check(program) == [False]  # as for a first guess alone
        bench.compile_ahead(program.kernels)
        assert bench.check(program) == [True]
        assert bench.elapsed() < inner.elapsed() / 2
    assert running_workers() == workers


def test_a_kernel_that_does_not_compile_is_left_to_the_check():
    program = split_program(FUSED)
    broken = program._replace(steps=(program.kernels[0]._replace(source="{}"),))
    with triton_pool.with_triton_pool(contextlib.nullcontext(LooksOnDisk()), FUSED) as bench:
        bench.compile_ahead(broken.kernels)
        assert bench.check(broken) == [False]


def test_a_later_process_needs_no_triton_for_another_size():
    code = """
        import fe_tuner
        from fe_tuner.candidates.forms.fusion import split_program
        from fe_tuner.gpu.runtime.compiler import compile_kernel
        graph = fe_tuner.conv((int(sys.argv[1]), 8, 9, 9), (8, 8, 1, 1), bias=True, layout="nhwc")
        blob = compile_kernel(split_program(graph).kernels[0], sys.argv[2])
        print(b".text.epilogue" in blob, "triton" in sys.modules)
        """
    printed = [run_python(code, *arguments).split() for arguments in (("2", "9.0"), ("5", "9.0"), ("2", "8.0"))]
    assert printed == [["True", "True"], ["True", "False"], ["True", "True"]]


def test_jobs_start_by_their_turns():
    pool = triton_pool.pool()
    pool.submit(functools.partial(time.sleep, 0.3))
    late, dropped, early = (pool.submit(job, turn) for job, turn in ((time.time, 2), (os.abort, 1), (time.time, 0)))
    assert dropped.cancel() and early.result() < late.result()


def test_the_kernels_of_a_search_are_foreseen_with_no_gpu():
    depthwise = fe_tuner.conv((2, 8, 9, 9), (8, 1, 3, 3), groups=8, bias=True, layout="nhwc")
    found = likely_kernels(depthwise, Options(), H100)
    assert {*next(direct_programs(depthwise)).kernels, *split_program(depthwise).kernels} <= set(found)
    stem = fe_tuner.conv((8, 3, 64, 64), (64, 3, 7, 7), stride=2)
    assert {"rearrange", "mend_nonfinite"} <= {kernel.name for kernel in likely_kernels(stem, Options(), H100)}


def test_what_is_foreseen_is_compiled():
    Foresight().expect(FUSED, Options(forms=False), H100)
    for _ in range(2):  # after the listing, and after what that has queued
        triton_pool.pool().submit(int, triton_pool.LATER_SEARCH).result()
    assert kernel_cache.has(split_program(FUSED).kernels[0].source, "9.0")


def test_a_batch_foresees_only_what_it_must_search(cache, monkeypatch):
    expected, machine = set(), replay_machine()._replace(compiles=True)
    monkeypatch.setattr(Foresight, "expect", lambda self, graph, *_: expected.add(graph))
    graphs = list(machine.open_bench.__self__.recordings)[:4]
    jobs = jobs_for(Item("a", graph, Options(limit=1)) for graph in graphs)
    list(tune_locally(jobs[2:3], [replay_machine()], open_store(cache)))
    assert not expected
    list(tune_locally(jobs, [machine], open_store(cache)))
    assert graphs[3] in expected and graphs[2] not in expected
