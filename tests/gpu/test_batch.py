"""Batches on a real GPU."""

import contextlib
import functools

import pytest
from support import ROOT, command, command_json

import fe_tuner
from fe_tuner.batch.local import tune_locally
from fe_tuner.batch.machines import Machine
from fe_tuner.batch.work import jobs_for
from fe_tuner.cache import open_store
from fe_tuner.gpu.measure.bench import open_graph_bench
from fe_tuner.gpu.system import driver
from fe_tuner.gpu.system.device import open_device
from fe_tuner.search.options import Options
from fe_tuner.workers.bench import Deadlines, open_worker_bench
from fe_tuner.workload.expand import Item

from . import oracle

pytestmark = pytest.mark.gpu

GRAPHS = [fe_tuner.conv((2, 32, 14, 14), (filters, 32, 3, 3), layout="nhwc") for filters in (32, 64, 96)]
FAULTS = {
    GRAPHS[0]: "*(int*)at = 1;",
    GRAPHS[1]: "for (long long start = clock64(); clock64() - start < 60000000000LL;) {}",  # half a minute
}


@contextlib.contextmanager
def faulty_bench(graph, options):
    """Opened in the worker. The second listed plan really goes wrong on the GPU."""
    device = open_device()
    source = f'extern "C" __global__ void fault(long long at) {{ {FAULTS.get(graph, "")} }}'
    with open_graph_bench(device, graph, options) as bench:
        check = bench.check

        def planted(program, patience_s):
            if program == bench.candidates()[1]:
                device.cupy.RawKernel(source, "fault")((1,), (1,), (8,))
            return check(program)  # with endless patience, so that a busy machine makes no plan slow

        bench.check = planted
        yield bench


def test_an_illegal_access_and_a_hang_each_cost_one_candidate(cache):
    def open_bench(graph, options):
        deadlines = Deadlines(300, 10 if graph == GRAPHS[1] else 120)  # a busy machine must not make a hang of a crash
        return open_worker_bench(functools.partial(faulty_bench, graph, options), "faulty", deadlines=deadlines)

    items = [Item(str(number), graph, Options(limit=4, forms=False)) for number, graph in enumerate(GRAPHS)]
    rows = tune_locally(jobs_for(items), [Machine(open_device().platform, open_bench)], open_store(cache))
    rows = sorted(rows, key=lambda row: row.item.name)  # they come as they finish
    outcomes = [[trial.outcome for trial in row.entry.result.trials] for row in rows]
    assert outcomes == [["ok", "crash", "ok", "ok", "ok"], ["ok", "hang", "ok", "ok", "ok"], ["ok"] * 4]
    for graph in GRAPHS:
        oracle.assert_right(fe_tuner.load(graph, on_miss="error"))


@contextlib.contextmanager
def slow_bench(graph, options, seconds):
    """Opened in the worker. The second listed plan has a kernel more, which takes about so long."""
    device = open_device()
    loop = f"for (long long start = clock64(); clock64() - start < {int(1.5e9 * seconds)}LL;) {{}}"
    spin = device.cupy.RawKernel(f'extern "C" __global__ void spin() {{ {loop} }}', "spin")
    spin.compile()
    with open_graph_bench(device, graph, options) as bench:
        executable = bench._executable(bench.candidates()[1])
        run = executable.run
        executable.run = lambda *arguments, **named: (run(*arguments, **named), spin((1,), (1,), ()))
        yield bench


@pytest.mark.parametrize(("seconds", "outcome", "samples"), [(0.3, "ok", 1), (25, "slow", 0)])
def test_a_slow_candidate_runs_once_or_is_stopped(seconds, outcome, samples, cache):
    def open_bench(graph, options):
        return open_worker_bench(functools.partial(slow_bench, graph, options, seconds), "faulty")

    jobs = jobs_for([Item("graph", GRAPHS[2], Options(limit=3, forms=False))])
    [row] = tune_locally(jobs, [Machine(open_device().platform, open_bench)], open_store(cache))
    assert (row.entry.result.trials[1].outcome, row.entry.result.trials[1].samples) == (outcome, samples)
    oracle.assert_right(fe_tuner.load(GRAPHS[2], on_miss="error"))


def test_devices_and_the_warning_about_a_busy_gpu():
    open_device()  # this process is the other user
    workload = ROOT / "examples" / "service.yaml"
    assert "other process" in command("tune", workload, "--devices", "all", "--limit", 1).stderr
    assert {row["source"] for row in command_json("tune", workload, "--limit", 1)} == {"cache"}
    assert "are visible" in command("tune", workload, "--devices", driver.gpu_count(), status=2).stderr
    assert "no usable GPU" in command("tune", workload, status=3, CUDA_VISIBLE_DEVICES="").stderr
