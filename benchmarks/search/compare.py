"""GPU time and tuning time of PyTorch with cudnn.benchmark=True, cuDNN's first guess, and fe_tuner.

    python -m benchmarks.search.compare WORKLOAD... [--deep] [--budget S] [--json FILE] [--keep CACHE]

Each side tunes in a new process with empty caches of compiled kernels, so that none profits from another's
work. Then all sides are timed in turns on the same tensors, in the two ways of two_ways.py.
"""

import argparse
import functools
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

import fe_tuner
from benchmarks import limits, peer, two_ways
from fe_tuner.cache import open_store
from fe_tuner.cache.maintenance import import_stores
from fe_tuner.cache.store import Folder
from fe_tuner.cli.output import table
from fe_tuner.workload.expand import Item
from fe_tuner.workload.reader import read_workloads

Row = dict[str, Any]
PYTORCH, GUESS = "PyTorch", "first guess"


def tune_in_a_new_process(workloads: list[str], options: dict[str, Any], cache: Path) -> dict[str, Row]:
    flags = [text for name, value in options.items() if value is not None for text in (f"--{name}", str(value))]
    command = [sys.executable, "-m", "fe_tuner", "tune", *workloads, *flags, "--json", "--cache", str(cache)]
    places = ("CUDA_CACHE_PATH", "TRITON_HOME", "TRITON_CACHE_DIR")
    environment = os.environ | dict.fromkeys(places, f"{cache}-kernels")
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode > 1 or not done.stdout:
        sys.exit(done.stderr)
    return {row["key"]: row for row in reversed(json.loads(done.stdout))}


def tune_pytorch(item: Item, inputs: list[torch.Tensor]) -> tuple[dict[str, peer.Call], float]:
    cudnn = torch.backends.cudnn
    cudnn.benchmark, cudnn.benchmark_limit = True, item.options.limit
    cudnn.allow_tf32, cudnn.deterministic = item.options.tf32, item.options.deterministic
    torch.backends.cuda.matmul.allow_tf32 = item.options.tf32
    graph = item.graph
    if graph.arguments.get("lengths"):  # the sequences are full, so PyTorch is spared both masks and pages
        kept = {name: value for name, value in graph.arguments.items() if name not in ("lengths", "page_size", "pages")}
        graph = getattr(fe_tuner, graph.op)(**kept)
        inputs = peer.random_inputs(graph)
    torch.cuda.synchronize()
    started = time.perf_counter()
    with torch.cuda.stream(two_ways.stream()):
        calls = peer.warmed_calls(graph, inputs)
    torch.cuda.synchronize()
    return calls, time.perf_counter() - started


def measure(item: Item, searches: dict[str, dict[str, Row]], folder: Path) -> Row:
    """Raises NotImplementedError if a side cannot run the graph."""
    found = {side: rows[item.graph.key] for side, rows in searches.items()}
    if failure := next((row["error"] for row in found.values() if row["error"]), None):
        raise NotImplementedError(failure)
    inputs, restrictions = peer.random_inputs(item.graph), item.options.restrictions._asdict()
    theirs, seconds = tune_pytorch(item, inputs)
    plans = {side: fe_tuner.load(item.graph, cache=folder / side, **restrictions) for side in (GUESS, *searches)}
    times = two_ways.gpu_times(theirs | {side: functools.partial(plan, *inputs) for side, plan in plans.items()})
    last = list(searches)[-1]
    return {
        "name": item.name,
        "op": item.graph.op,
        "us": {PYTORCH: [min(way) for way in zip(*map(times.get, theirs))]} | {side: times[side] for side in plans},
        "stated_us": {side: plans[side].time_us for side in searches},
        "tuning_s": {PYTORCH: seconds} | {side: row["seconds"] for side, row in found.items()},
        "plan": {side: row["plan"] for side, row in found.items()},
        "limit_us": limits.least_time_us(item.graph),
        "trials": [[trial.found_s, trial.time_us] for trial in plans[last].trials if trial.outcome == "ok"],
    }


def report(workload: str, rows: list[Row]) -> None:
    sides, searches = list(rows[0]["us"]), list(rows[0]["plan"])
    print(f"\n{workload}: {len(rows)} graphs on {peer.versions()}; us {' / '.join(two_ways.WAYS)}")

    def cells(row: Row) -> list[object]:
        times = (" / ".join(f"{time:.1f}" for time in row["us"][side]) for side in sides)
        over = row["us"][sides[-1]][0] / row["limit_us"]
        return [row["name"], *times, f"{over:.1f}", re.sub(r"(^|, )engine.*", "", row["plan"][sides[-1]])]

    table(["graph", *(f">{side}" for side in sides), ">over the limit", "form"], map(cells, rows))
    for side in sides[1:]:
        ways = [geometric_mean(row["us"][PYTORCH][way] / row["us"][side][way] for row in rows) for way in (0, 1)]
        print(f"{side}: " + ", ".join(f"{gain:.3f}x {way}" for gain, way in zip(ways, two_ways.WAYS)))
    distance = geometric_mean(row["us"][sides[-1]][0] / row["limit_us"] for row in rows)
    print(f"{sides[-1]}: {distance:.2f} times the limit")
    for side in (PYTORCH, *searches):
        ratio = geometric_mean(row["us"][side][0] / row["us"][side][1] for row in rows)
        seconds = [row["tuning_s"][side] for row in rows]
        print(f"{side}: {ratio:.3f} times as long from Python; tuning takes a median of {median(seconds):.2f} s")
    for side in searches:
        close = sum(all(abs(row["stated_us"][side] - us) <= max(1, us / 10) for us in row["us"][side]) for row in rows)
        print(f"{side}: time_us is within 10% or 1 us of both ways on {close} of {len(rows)}")
        for other in [PYTORCH, *searches[: searches.index(side)]]:
            for number, way in enumerate(two_ways.WAYS):
                pairs = {row["name"]: (row["us"][side][number], row["us"][other][number]) for row in rows}
                slower = [f"{name} {a:.1f} > {b:.1f}" for name, (a, b) in pairs.items() if a > max(1.05 * b, b + 0.5)]
                print(f"  over 5% and 0.5 us slower than {other}, {way}: {'; '.join(slower) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="workload")
    parser.add_argument("--deep", action="store_true", help="add a deep search to the one at limit=10")
    parser.add_argument("--budget", type=float, help="the seconds of each deep search")
    parser.add_argument("--keep", type=Path, help="a cache folder to add the last search's plans to")
    parser.add_argument("--json", type=Path, help="a file for every figure")
    settings = parser.parse_args()
    logging.getLogger("fe_tuner").setLevel(logging.ERROR)  # the first guess is a miss on purpose
    flags = {"limit=10": {"limit": 10, "search": "heuristic"}} | (
        {"deep": {"search": "deep", "budget": settings.budget}} if settings.deep else {}
    )
    results: dict[str, list[Row]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        searches = {side: tune_in_a_new_process(settings.workloads, flags[side], folder / side) for side in flags}
        if settings.keep:
            import_stores([open_store(folder / list(flags)[-1])], Folder(settings.keep))
        os.environ["CUDA_CACHE_PATH"] = str(folder / "pytorch-kernels")
        for path in settings.workloads:
            rows = results[Path(path).stem] = []
            for item in read_workloads([path], {"limit": 10}):
                try:
                    rows.append(measure(item, searches, folder))
                except RuntimeError as error:  # NotImplementedError too
                    print(f"left out {item.name!r}: {error}")
            if settings.json:
                settings.json.write_text(json.dumps({"versions": peer.versions(), "workloads": results}))
            if rows:
                report(path, rows)


if __name__ == "__main__":
    main()
