"""Wall time of whole models, in PyTorch and accelerated: eager, as a CUDA graph, and under torch.compile.

    python benchmarks/models.py [--budget 1] [--sides uncompiled compiled] [--cache PATH] [--only NAME...]

Both sides have cudnn.benchmark=True. Each model is traced; its convolutions get a deep search, and its attention a
listed one. A run that is cut short goes on from its cache.
"""

import argparse
import contextlib
import copy
import functools
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median, quantiles
from typing import NamedTuple

import peer
import torch
import torch._inductor.config
from turns import in_turns
from zoo import MODELS, Job

import fe_tuner.pytorch
from fe_tuner.cache import open_store
from fe_tuner.cache.entry import Entry
from fe_tuner.cli.output import table
from fe_tuner.gpu.system.device import open_device
from fe_tuner.plans.request import Request
from fe_tuner.pytorch.comparing import comparison
from fe_tuner.search.options import Options
from fe_tuner.workload.misses import graph_line

Step = Callable[[], object]

WAYS = ("eager", "CUDA graph", "compiled")
_WARM_UP, _SAMPLE_S = 18, 0.005  # plans turn into CUDA graphs after 16 calls
_FEWEST_PAIRS, _GOOD_ENOUGH, _LONGEST_S = 6, 0.005, 6.0


class Timing(NamedTuple):
    pytorch_ms: float
    ours_ms: float
    gain: float
    error: float  # the gain's standard error, as a share of it


Times = dict[str, Timing]  # by way of running


def _sample(step: Step, count: int, depth: int = 0) -> float:
    if depth:  # where CPython's stack crosses into a new block, every call maps one. No side may sit there for good
        return _sample(step, count, depth - 1)
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def timing(steps: Sequence[Step], warm_up: int) -> Timing:
    """A host's speed drifts by more than the gains. So the sides alternate, and the gain is their median ratio."""
    for step in [*steps] * warm_up:
        step_s = _sample(step, 1)
    count, deadline = math.ceil(_SAMPLE_S / step_s), time.perf_counter() + _LONGEST_S
    pairs: list[list[float]] = []
    while True:
        for order in (1, -1):
            pairs.append([_sample(step, count, 37 * len(pairs) % 128) for step in steps[::order]][::order])
        low, gain, high = quantiles(theirs / ours for theirs, ours in pairs)
        error = 0.93 * (high - low) / gain / math.sqrt(len(pairs))  # of a median, by the normal law
        if len(pairs) >= _FEWEST_PAIRS and (error < _GOOD_ENOUGH or time.perf_counter() > deadline):
            return Timing(*(1000 * median(side) for side in zip(*pairs)), gain, error)


def captured(step: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


@functools.cache
def built(name: str, device: str = "cuda") -> torch.nn.Module:
    with torch.device(device):
        return MODELS[name].build()


def workload(jobs: Sequence[Job], budget: float) -> dict[fe_tuner.Graph, Options]:
    graphs = []
    for job in jobs:
        with job.autocast("cpu"):
            graphs += fe_tuner.pytorch.trace(*job.make(built(job.name, "meta"), "meta")).graphs.values()
    return {g: Options() if g.op.startswith("sdpa") else Options(search="deep", budget=budget) for g in graphs}


def tune(graphs: dict[fe_tuner.Graph, Options], cache: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "graphs.yaml")
        file.write_text("\n".join(["graphs:", *(graph_line(g.key[:12], g, options) for g, options in graphs.items())]))
        subprocess.run([sys.executable, "-m", "fe_tuner", "tune", file, "--cache", cache], stdout=sys.stderr)


def compare_for_compiling(graphs: Iterable[fe_tuner.Graph], cache: str) -> None:
    """Now, because the GPU will be busy while the models compile side by side."""
    torch.backends.cudnn.benchmark = False
    for graph in graphs:
        request = Request(graph, Options(), open_device(), open_store(cache), "error")
        if isinstance(entry := request.look_up(), Entry):
            comparison(request, entry, compiled=True)


def uncompiled(job: Job, cache: str, verbose: bool) -> tuple[Times, str]:
    torch.backends.cudnn.benchmark = True
    model, x = job.make(built(job.name))
    ours = fe_tuner.pytorch.accelerate(copy.deepcopy(model), on_miss="tune", cache=cache)
    steps = [job.step(model, x), job.step(ours, x)]
    steps[0]()
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # or each comparison would search again
        steps[1]()
    times = {"eager": timing(steps, _WARM_UP if job.batch == 1 else 4)}
    try:
        times["CUDA graph"] = timing([captured(step) for step in steps], warm_up=2)
    except RuntimeError as error:
        print(f"{job} cannot be captured: {str(error)[:300]}", file=sys.stderr)
    rows = fe_tuner.pytorch.summary(ours)
    if verbose:
        print(job, times, rows, file=sys.stderr)
    return times, f"{len({row.graph for row in rows if row.runs_on == 'plan'})} of {len({row.graph for row in rows})}"


def prepare_compiled(cache: str, job: Job) -> Callable[[], Timing]:
    # Without names of their own, the kernels that both sides have are compiled and autotuned once.
    torch._inductor.config.triton.unique_kernel_names = torch._inductor.config.triton.descriptive_names = False
    model, x = job.make()
    ours = fe_tuner.pytorch.accelerate(copy.deepcopy(model), cache=cache)
    steps = [job.step(torch.compile(side, dynamic=False), x) for side in (model, ours)]
    for step in steps:
        with contextlib.suppress(torch.OutOfMemoryError):  # other processes have it; then the warm-up compiles
            step()
        torch.cuda.empty_cache()
    print(f"{job} is compiled", file=sys.stderr)
    return lambda: timing(steps, _WARM_UP if job.batch == 1 else 2)


def report(results: dict[Job, Times], on_plans: dict[Job, str]) -> None:
    def cells(found: Timing | None) -> list[str]:
        if not found:
            return [""] * 3
        return [f"{found.pytorch_ms:.2f}", f"{found.ours_ms:.2f}", f"{found.gain:.3f}x ±{found.error:.1%}"]

    print(f"{peer.versions()}; ms per step")
    table(
        ["step", ">on plans", *(heading for way in WAYS for heading in (f">{way}", ">ours", ">gain"))],
        ([job, on_plans[job], *(c for way in WAYS for c in cells(times.get(way)))] for job, times in results.items()),
    )
    for way in WAYS:
        if gains := {job: times[way].gain for job, times in results.items() if way in times}:
            worst = min(gains, key=gains.__getitem__)
            mean = geometric_mean([gain for job, gain in gains.items() if MODELS[job.name].convolutional] or [1])
            print(f"{way}: {mean:.3f}x on the convolutional models; at worst {gains[worst]:.3f}x ({worst})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for each deep search")
    parser.add_argument("--sides", nargs="+", choices=["uncompiled", "compiled"], default=["uncompiled", "compiled"])
    parser.add_argument("--cache", help="where the plans are, or will be; by default a temporary folder")
    parser.add_argument("--verbose", action="store_true", help="print where each graph went")
    settings = parser.parse_args()
    jobs = [
        Job(name, training, batch)
        for name in settings.only
        for training in (False, True)
        for batch in (1, MODELS[name].large_batch)
    ]
    with tempfile.TemporaryDirectory() as folder:
        cache = settings.cache or folder
        graphs = workload(jobs, settings.budget)
        tune(graphs, cache)
        results: dict[Job, Times] = {job: {} for job in jobs}
        on_plans = dict.fromkeys(jobs, "")
        for job in jobs if "uncompiled" in settings.sides else ():
            results[job], on_plans[job] = uncompiled(job, cache, settings.verbose)
        if "compiled" in settings.sides:
            compare_for_compiling(graphs, cache)
            torch.cuda.empty_cache()
            jobs.sort(key=lambda job: not job.training)  # spreads the slow ones over the processes
            for job, found in zip(jobs, in_turns(functools.partial(prepare_compiled, cache), jobs)):
                results[job]["compiled"] = found
    report(results, on_plans)


if __name__ == "__main__":
    main()
