"""Wall time of whole models, in PyTorch and accelerated: eager, as a CUDA graph, and under torch.compile.

    python benchmarks/models.py [--deep N] [--sides uncompiled compiled] [--cache PATH] [--only NAME...]

Both sides have cudnn.benchmark=True. Each model is traced, and every graph gets a listed search. `--deep N` gives a
deep search to the N graphs that lose the largest share of their step against the memory and arithmetic limits.
torch.compile runs at the large batch only.
"""

import argparse
import contextlib
import copy
import functools
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

import limits
import peer
import torch
from turns import in_turns
from zoo import MODELS, Job

import fe_tuner.pytorch
from fe_tuner.cache import open_store
from fe_tuner.cache.choose import best
from fe_tuner.cli.output import table
from fe_tuner.search.options import Options
from fe_tuner.workload.misses import graph_line

Step = Callable[[], object]
Times = dict[str, list[float]]  # by way of running: PyTorch's milliseconds, then ours

WAYS = ("eager", "CUDA graph", "compiled")
_WARM_UP, _FEWEST_ROUNDS, _ROUND_S, _TIMING_S = 18, 2, 0.01, 0.4


def wall_ms(steps: Sequence[Step], warm_up: int = 2) -> list[float]:
    """Per step, in the fastest of some rounds, since a busy host only adds time. A round waits for the GPU."""

    def run(step: Step, count: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / count

    for step in steps:
        run(step, warm_up)
    step_s = run(steps[0], 1)
    count = max(2, round(_ROUND_S / step_s))
    rounds = [[run(step, count) for step in steps] for _ in range(max(_FEWEST_ROUNDS, int(_TIMING_S / step_s / count)))]
    return [1000 * min(times) for times in zip(*rounds)]


def captured(step: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


@functools.cache
def built(name: str) -> torch.nn.Module:
    with torch.device("cuda"):
        return MODELS[name].build()


def tune(graphs: Sequence[fe_tuner.Graph], cache: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "graphs.yaml")
        file.write_text("\n".join(["graphs:", *(graph_line(graph.key[:12], graph, Options()) for graph in graphs)]))
        command = [sys.executable, "-m", "fe_tuner", "tune", str(file), "--cache", cache, *flags]
        print(*subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-2:], sep="\n")


def trace_and_tune(jobs: Sequence[Job], cache: str, deep: int, budget: str) -> None:
    torch.backends.cudnn.benchmark = False
    traces = []
    for job in jobs:
        with job.autocast():
            traces.append(fe_tuner.pytorch.trace(*job.make(built(job.name))))
    tune(list({graph: None for trace in traces for graph in trace.graphs.values()}), cache)
    losses: Counter[fe_tuner.Graph] = Counter()
    for trace in traces if deep else ():
        entries = {name: best(open_store(cache).entries(graph.key)) for name, graph in trace.graphs.items()}
        times = {name: entry.result.default_time_us for name, entry in entries.items() if entry}
        total = sum(times[name] * trace.counts[name] for name in times)
        for name, time_us in times.items():
            if not (graph := trace.graphs[name]).op.startswith("sdpa"):  # whose list is as good as its knobs
                losses[graph] += (time_us - limits.least_time_us(graph)) * trace.counts[name] / total
    if deep:
        tune([graph for graph, _ in losses.most_common(deep)], cache, "--search", "deep", "--budget", budget)


def uncompiled(job: Job, cache: str, verbose: bool) -> tuple[Times, str]:
    torch.backends.cudnn.benchmark = True
    model, x = job.make(built(job.name))
    ours = fe_tuner.pytorch.accelerate(copy.deepcopy(model), cache=cache)
    steps = [job.step(model, x), job.step(ours, x)]
    steps[0]()  # PyTorch's search, whose results both sides share
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # so that it need not search again, to compare
        steps[1]()
    times = {"eager": wall_ms(steps, _WARM_UP if job.batch == 1 else 1)}
    try:
        times["CUDA graph"] = wall_ms([captured(step) for step in steps], warm_up=1)
    except RuntimeError as error:
        print(f"{job} cannot be captured: {str(error)[:300]}", file=sys.stderr)
    rows = fe_tuner.pytorch.summary(ours)
    if verbose:
        print(job, times, rows, file=sys.stderr)
    return times, f"{len({row.graph for row in rows if row.runs_on == 'plan'})} of {len({row.graph for row in rows})}"


def prepare_compiled(cache: str, side: tuple[Job, bool]) -> Callable[[], float]:
    job, accelerated = side
    model, x = job.make()
    if accelerated:
        fe_tuner.pytorch.accelerate(model, cache=cache)
    step = job.step(torch.compile(model, dynamic=False), x)
    with contextlib.suppress(torch.OutOfMemoryError):  # other processes have it; then the warm-up compiles
        step()
    torch.cuda.empty_cache()
    return lambda: wall_ms([step])[0]


def report(results: dict[Job, Times], on_plans: dict[Job, str]) -> None:
    def cells(pair: list[float] | None) -> list[str]:
        return [f"{pair[0]:.2f}", f"{pair[1]:.2f}", f"{pair[0] / pair[1]:.2f}x"] if pair else [""] * 3

    print(f"{peer.versions()}; ms per step")
    table(
        ["step", ">on plans", *(heading for way in WAYS for heading in (f">{way}", ">ours", ">gain"))],
        ([job, on_plans[job], *(c for way in WAYS for c in cells(times.get(way)))] for job, times in results.items()),
    )
    for way in WAYS:
        if gains := {job: times[way][0] / times[way][1] for job, times in results.items() if way in times}:
            worst = min(gains, key=gains.__getitem__)
            mean = geometric_mean([gain for job, gain in gains.items() if MODELS[job.name].convolutional] or [1])
            print(f"{way}: {mean:.3f}x on the convolutional models; at worst {gains[worst]:.3f}x ({worst})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--deep", type=int, default=0, metavar="N")
    parser.add_argument("--budget", default="3s", help="of each deep search")
    parser.add_argument("--sides", nargs="+", choices=["uncompiled", "compiled"], default=["uncompiled", "compiled"])
    parser.add_argument("--tuned", action="store_true", help="the cache has every plan already")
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
        if not settings.tuned:
            trace_and_tune(jobs, cache, settings.deep, settings.budget)
        results: dict[Job, Times] = {job: {} for job in jobs}
        on_plans = dict.fromkeys(jobs, "")
        for job in jobs if "uncompiled" in settings.sides else ():
            results[job], on_plans[job] = uncompiled(job, cache, settings.verbose)
        sides = [
            (job, ours) for job in jobs if job.batch > 1 and "compiled" in settings.sides for ours in (False, True)
        ]
        sides.sort(key=lambda side: not side[0].training)  # spreads the slow ones over the processes
        torch.cuda.empty_cache()
        for (job, _), time_ms in zip(
            sides, in_turns(functools.partial(prepare_compiled, cache), sides) if sides else ()
        ):
            results[job].setdefault("compiled", []).append(time_ms)
    report(results, on_plans)


if __name__ == "__main__":
    main()
