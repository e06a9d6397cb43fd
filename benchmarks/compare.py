"""GPU time and tuning time of PyTorch with cudnn.benchmark=True, cuDNN's first guess, and fe_tuner.

    python benchmarks/compare.py configs/resnet50.yaml [--limit 10] [--runs 2] [--json FILE]

Each side tunes in a new process with an empty cache of compiled cuDNN kernels, so that none profits from another's
work. Then one timer takes all sides in turns, on the same tensors.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import peer
import torch

import fe_tuner
from fe_tuner.cli.output import table
from fe_tuner.gpu.device import open_device
from fe_tuner.gpu.timer import timer
from fe_tuner.workload.expand import Item
from fe_tuner.workload.reader import read_workloads

ROUNDS = 21
BURST_US = 300


def tune_in_a_new_process(settings: argparse.Namespace, cache: Path) -> dict[str, dict[str, Any]]:
    limit = [] if settings.limit is None else ["--limit", str(settings.limit)]
    command = [sys.executable, "-m", "fe_tuner", "tune", settings.workload, *limit, "--json", "--cache", str(cache)]
    environment = os.environ | {"CUDA_CACHE_PATH": f"{cache}-kernels"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode > 1 or not done.stdout:
        sys.exit(done.stderr)
    return {row["name"]: row for row in json.loads(done.stdout)}


def tune_pytorch(item: Item, inputs: list[torch.Tensor]) -> tuple[dict[str, peer.Call], float]:
    cudnn = torch.backends.cudnn
    cudnn.benchmark, cudnn.benchmark_limit = True, item.options.limit
    cudnn.allow_tf32, cudnn.deterministic = item.options.tf32, item.options.deterministic
    torch.cuda.synchronize()
    started = time.perf_counter()
    calls = peer.warmed_calls(item.graph, inputs)
    torch.cuda.synchronize()
    return calls, time.perf_counter() - started


def gpu_times(calls: dict[str, peer.Call]) -> dict[str, float]:
    clock, functions = timer(open_device()), list(calls.values())
    for call in functions:
        call()
    slowest = max(time for [time] in clock.time(functions, [1] * len(calls), 1))
    burst = max(1, min(16, round(BURST_US / slowest)))
    samples = clock.time(functions, [burst] * len(calls), ROUNDS if slowest < 20_000 else 3)
    return {name: median(times) for name, times in zip(calls, samples)}


def measure(item: Item, caches: list[Path], pytorch_seconds: float) -> dict[str, Any]:
    inputs = peer.random_inputs(item.graph)
    theirs, _ = tune_pytorch(item, inputs)
    restrictions = item.options.restrictions._asdict()
    plans = {"first guess": fe_tuner.load(item.graph, cache=caches[0].with_name("empty"), **restrictions)}
    plans |= {cache.name: fe_tuner.load(item.graph, on_miss="error", cache=cache, **restrictions) for cache in caches}
    times = gpu_times(theirs | {name: (lambda plan=plan: plan(*inputs)) for name, plan in plans.items()})
    backend = min(theirs, key=times.__getitem__)
    return {
        "name": item.name,
        "pytorch_us": times[backend],
        "pytorch_backend": backend,
        "first_guess_us": times["first guess"],
        "ours_us": [times[cache.name] for cache in caches],
        "pytorch_tuning_s": pytorch_seconds,
    }


def report(rows: list[dict[str, Any]]) -> None:
    headings = ["graph", ">PyTorch us", ">first guess us", ">ours us", ">vs PyTorch", ">PyTorch tunes s", ">we tune s"]
    table(
        headings,
        (
            [
                row["name"] + (f" (against {row['pytorch_backend']})" if row["pytorch_backend"] != "conv" else ""),
                *(f"{time:.1f}" for time in (row["pytorch_us"], row["first_guess_us"], row["ours_us"][0])),
                f"{row['pytorch_us'] / row['ours_us'][0]:.2f}x",
                *(f"{row[key]:.3f}" for key in ("pytorch_tuning_s", "tuning_s")),
            ]
            for row in rows
        ),
    )
    print(f"\n{peer.versions()}; {len(rows)} graphs")
    first = geometric_mean(row["pytorch_us"] / row["first_guess_us"] for row in rows)
    runs = range(len(rows[0]["ours_us"]))
    ours = ", ".join(f"{geometric_mean(row['pytorch_us'] / row['ours_us'][run] for row in rows):.3f}x" for run in runs)
    print(f"Speed against PyTorch, geometric mean: first guess {first:.3f}x, fe_tuner {ours}")
    worst = max(rows, key=lambda row: max(row["ours_us"]) / row["first_guess_us"])
    share = max(worst["ours_us"]) / worst["first_guess_us"]
    print(f"Worst against the first guess: {share:.3f} of its time ({worst['name']})")
    for label, combine in (("median", median), ("geometric mean", geometric_mean), ("total", sum)):
        theirs, own = (combine(row[key] for row in rows) for key in ("pytorch_tuning_s", "tuning_s"))
        print(f"Tuning time, {label}: PyTorch {theirs:.3f} s, fe_tuner {own:.3f} s ({own / theirs:.2f}x)")
    if len(runs) > 1:
        steady = sum(max(row["ours_us"]) <= 1.03 * min(row["ours_us"]) for row in rows)
        print(f"{len(runs)} searches picked plans within 3% of each other on {steady} of {len(rows)} graphs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("--limit", type=int, help="plans to time, on both sides; by default the file's")
    parser.add_argument("--runs", type=int, default=1, help="independent searches, to see how steady the choice is")
    parser.add_argument("--json", type=Path, help="a file for every figure")
    settings = parser.parse_args()
    logging.getLogger("fe_tuner").setLevel(logging.ERROR)  # the first guess is a miss on purpose
    items = read_workloads([settings.workload], {"limit": settings.limit})
    with tempfile.TemporaryDirectory() as folder:
        caches = [Path(folder, f"run{run}") for run in range(settings.runs)]
        searches = [tune_in_a_new_process(settings, cache) for cache in caches]
        os.environ["CUDA_CACHE_PATH"] = f"{folder}/pytorch-kernels"
        seconds = {}
        for item in items:
            try:
                if failure := next(filter(None, (search[item.name]["error"] for search in searches)), None):
                    raise NotImplementedError(failure)
                seconds[item.name] = tune_pytorch(item, peer.random_inputs(item.graph))[1]
            except NotImplementedError as error:
                print(f"left out {item.name!r}: {error}")
        rows = [
            measure(item, caches, seconds[item.name])
            | {"tuning_s": searches[0][item.name]["seconds"], "searches": [search[item.name] for search in searches]}
            for item in items
            if item.name in seconds
        ]
    if not rows:
        sys.exit("no graph could be compared")
    if settings.json:
        settings.json.write_text(json.dumps({"versions": peer.versions(), "graphs": rows}, indent=1))
    report(rows)


if __name__ == "__main__":
    main()
