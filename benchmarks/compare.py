"""GPU time and tuning time of PyTorch with cudnn.benchmark=True, cuDNN's first guess, and fe_tuner.

    python benchmarks/compare.py configs/resnet50.yaml [--limit 10] [--search deep] [--runs 2] [--json FILE]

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
from statistics import geometric_mean, mean, median
from typing import Any

import limits
import peer
import torch

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.cache.maintenance import import_stores
from fe_tuner.cache.store import Folder
from fe_tuner.cli.output import table
from fe_tuner.workload.expand import Item
from fe_tuner.workload.reader import read_workloads

Row = dict[str, Any]


def tune_in_a_new_process(workloads: list[str], options: dict[str, Any], cache: Path) -> dict[str, Row]:
    flags = [text for name, value in options.items() if value is not None for text in (f"--{name}", str(value))]
    command = [sys.executable, "-m", "fe_tuner", "tune", *workloads, *flags, "--json", "--cache", str(cache)]
    environment = os.environ | {"CUDA_CACHE_PATH": f"{cache}-kernels"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode > 1 or not done.stdout:
        sys.exit(done.stderr)
    return {row["key"]: row for row in reversed(json.loads(done.stdout))}


def tune_pytorch(item: Item, inputs: list[torch.Tensor]) -> tuple[dict[str, peer.Call], float]:
    cudnn = torch.backends.cudnn
    cudnn.benchmark, cudnn.benchmark_limit = True, item.options.limit
    cudnn.allow_tf32, cudnn.deterministic = item.options.tf32, item.options.deterministic
    torch.cuda.synchronize()
    started = time.perf_counter()
    calls = peer.warmed_calls(item.graph, inputs)
    torch.cuda.synchronize()
    return calls, time.perf_counter() - started


def measure(item: Item, caches: list[Path], baseline: Path | None) -> Row:
    inputs = peer.random_inputs(item.graph)
    theirs, _ = tune_pytorch(item, inputs)
    restrictions = item.options.restrictions._asdict()
    plans = {"first guess": fe_tuner.load(item.graph, cache=caches[0].with_name("empty"), **restrictions)}
    for cache in filter(None, [*caches, baseline]):
        plans[cache.name] = fe_tuner.load(item.graph, on_miss="error", cache=cache, **restrictions)
    times = peer.gpu_times(theirs | {name: (lambda plan=plan: plan(*inputs)) for name, plan in plans.items()})
    backend = min(theirs, key=times.__getitem__)
    trials = open_store(caches[0]).entries(item.graph.key)[0].result.trials
    return {
        "name": item.name,
        "pytorch_us": times[backend],
        "pytorch_backend": backend,
        "first_guess_us": times["first guess"],
        "listed_us": times[baseline.name] if baseline else None,
        "ours_us": [times[cache.name] for cache in caches],
        "limit_us": limits.least_time_us(item.graph),
        "trials": [trial._asdict() for trial in trials],
    }


def cells(row: Row) -> list[object]:
    ours, against = row["ours_us"][0], f" (against {row['pytorch_backend']})" * (row["pytorch_backend"] != "eager")
    return [
        row["name"] + against,
        *(time and f"{time:.1f}" for time in (row["pytorch_us"], row["first_guess_us"], row["listed_us"], ours)),
        f"{row['pytorch_us'] / ours:.2f}x",
        *(f"{time / row['limit_us']:.1f}" for time in (row["pytorch_us"], ours)),
        *(f"{row[key]:.2f}" for key in ("pytorch_tuning_s", "tuning_s")),
        row["plan"].split(", engine")[0] * (not row["plan"].startswith("engine")),
    ]


def report(workload: str, rows: list[Row]) -> None:
    print(f"\n{workload}: {len(rows)} graphs on {peer.versions()}")
    print("Times in us; 'over limit' is the time over what memory or arithmetic allows; tuning in seconds.")
    times = [">PyTorch", ">first guess", ">listed", ">ours", ">vs PyTorch"]
    table(["graph", *times, ">theirs over limit", ">ours", ">their tuning", ">ours", "form"], map(cells, rows))

    def speedup(times: list[float]) -> str:
        return f"{geometric_mean(row['pytorch_us'] / time for row, time in zip(rows, times)):.3f}x"

    runs = list(zip(*(row["ours_us"] for row in rows)))
    sides = {"first guess": "first_guess_us", "listed plans": "listed_us"}
    others = {label: [row[key] for row in rows] for label, key in sides.items() if rows[0][key]}
    print("Speed against PyTorch, geometric mean:", *(f"{label} {speedup(t)}," for label, t in others.items()), end=" ")
    print("fe_tuner", ", ".join(speedup(list(run)) for run in runs))
    for label, times in others.items():
        share, name = max((max(row["ours_us"]) / time, row["name"]) for row, time in zip(rows, times))
        print(f"Worst against the {label}: {share:.3f} times as long ({name})")
    theirs = geometric_mean(row["pytorch_us"] / row["limit_us"] for row in rows)
    ours = geometric_mean(row["ours_us"][0] / row["limit_us"] for row in rows)
    print(f"Over the limit, geometric mean: PyTorch {theirs:.1f}x, fe_tuner {ours:.1f}x")
    for combine in (median, mean):
        theirs, ours = (combine(row[key] for row in rows) for key in ("pytorch_tuning_s", "tuning_s"))
        print(f"Tuning time, {combine.__name__}: PyTorch {theirs:.3f} s, fe_tuner {ours:.3f} s ({ours / theirs:.2f}x)")
    if len(runs) > 1:
        steady = sum(max(row["ours_us"]) <= 1.03 * min(row["ours_us"]) for row in rows)
        print(f"{len(runs)} searches picked plans within 3% of each other on {steady} of {len(rows)} graphs")


def compare(settings: argparse.Namespace, folder: Path) -> dict[str, list[Row]]:
    options = {"limit": settings.limit, "search": settings.search, "budget": settings.budget}
    workloads = {path: read_workloads([path], options) for path in settings.workloads}
    caches = [folder / f"run{run}" for run in range(settings.runs)]
    baseline = folder / "listed" if settings.search == "deep" else None
    searches = [tune_in_a_new_process(settings.workloads, options, cache) for cache in caches]
    if baseline:
        listed_only = {"limit": settings.limit, "search": "heuristic"}
        searches.append(tune_in_a_new_process(settings.workloads, listed_only, baseline))
    os.environ["CUDA_CACHE_PATH"] = str(folder / "pytorch-kernels")
    tuning: dict[str, Row] = {}
    for item in (item for items in workloads.values() for item in items if item.graph.key not in tuning):
        ours = searches[0][item.graph.key]
        try:
            if failure := next(filter(None, (search[item.graph.key]["error"] for search in searches)), None):
                raise NotImplementedError(failure)
            _, seconds = tune_pytorch(item, peer.random_inputs(item.graph))
        except NotImplementedError as error:
            print(f"left out {item.name!r}: {error}")
        else:
            tuning[item.graph.key] = {"pytorch_tuning_s": seconds, "tuning_s": ours["seconds"], "plan": ours["plan"]}
    return {
        path: [measure(item, caches, baseline) | tuning[item.graph.key] for item in items if item.graph.key in tuning]
        for path, items in workloads.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="workload")
    parser.add_argument("--limit", type=int, help="listed plans to time, on both sides; by default the file's")
    parser.add_argument("--search", choices=["heuristic", "deep"], help="deep also times the listed search's winner")
    parser.add_argument("--budget", help="our time per graph, such as 3s")
    parser.add_argument("--runs", type=int, default=1, help="independent searches, to see how steady the choice is")
    parser.add_argument("--keep", type=Path, help="a cache folder to add our plans to, for `fe-tuner report`")
    parser.add_argument("--json", type=Path, help="a file for every figure")
    settings = parser.parse_args()
    os.environ["FE_TUNER_CUDA_GRAPHS"] = "0"  # PyTorch launches kernel by kernel, so we do too
    logging.getLogger("fe_tuner").setLevel(logging.ERROR)  # the first guess is a miss on purpose
    with tempfile.TemporaryDirectory() as folder:
        results = compare(settings, Path(folder))
        if settings.keep:
            import_stores([open_store(Path(folder, "run0"))], Folder(settings.keep))
    if settings.json:
        named = {Path(path).stem: rows for path, rows in results.items()}
        settings.json.write_text(json.dumps({"versions": peer.versions(), "workloads": named}))
    for path, rows in results.items():
        if rows:
            report(path, rows)


if __name__ == "__main__":
    main()
