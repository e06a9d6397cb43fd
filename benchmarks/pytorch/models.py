"""Wall time of whole models, in PyTorch and accelerated: eager, and as a CUDA graph.

    python -m benchmarks.pytorch.models [--budget 1] [--cache PATH] [--only NAME...]

Both sides have cudnn.benchmark=True. Each model is traced; its convolutions get a deep search, and its attention a
listed one. A run that is cut short goes on from its cache.
"""

import argparse
import copy
import functools
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import torch

import fe_tuner.pytorch
from benchmarks import peer
from benchmarks.pytorch.zoo import MODELS, Job
from fe_tuner.cli.output import table
from fe_tuner.pytorch.benchmarking.steps import WARM_UP, Timing, captured, timing
from fe_tuner.search.options import Options
from fe_tuner.workload.misses import graph_line

WAYS = ("eager", "CUDA graph")

Times = dict[str, Timing]  # by way of running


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


def accelerated(job: Job, cache: str, verbose: bool) -> tuple[Times, str]:
    torch.backends.cudnn.benchmark = True
    model, x = job.make(built(job.name))
    ours = fe_tuner.pytorch.accelerate(copy.deepcopy(model), on_miss="tune", cache=cache)
    steps = [job.step(model, x), job.step(ours, x)]
    steps[0]()
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # or each comparison would search again
        steps[1]()
    times = {"eager": timing(steps, WARM_UP if job.batch == 1 else 4)}
    try:
        times["CUDA graph"] = timing([captured(step) for step in steps], warm_up=2)
    except RuntimeError as error:
        print(f"{job} cannot be captured: {str(error)[:300]}", file=sys.stderr)
    rows = fe_tuner.pytorch.summary(ours)
    if verbose:
        print(job, times, rows, file=sys.stderr)
    return times, f"{len({row.graph for row in rows if row.runs_on == 'plan'})} of {len({row.graph for row in rows})}"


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
        for job in jobs:
            results[job], on_plans[job] = accelerated(job, cache, settings.verbose)
    report(results, on_plans)


if __name__ == "__main__":
    main()
