"""GPU time of fe_tuner beside every way that PyTorch has: eager, torch.compile, and each attention backend.

    python -m benchmarks.search.backends WORKLOAD... [--search deep]

PyTorch runs with cudnn.benchmark=True. One timer takes all sides in turns, on the same tensors.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import torch

import fe_tuner
from benchmarks import peer
from benchmarks.turns import in_turns
from fe_tuner.cli.output import table
from fe_tuner.gpu.system.device import open_device
from fe_tuner.pytorch.comparing import example_inputs
from fe_tuner.workload.expand import Item
from fe_tuner.workload.reader import read_workloads

Times = dict[str, float]


def first_result(results: Any) -> torch.Tensor:
    return (results[0] if isinstance(results, tuple) else results).float()


def computes_the_same(graph: Any, ours: Any, theirs: Any) -> bool:
    """Roughly, and apart from padding. It guards against timing a peer that was asked for something else."""
    if graph.arguments.get("dropout") or "float8" in graph.dtype:  # PyTorch has another mask, and no scales
        return True
    ours, theirs = first_result(ours), first_result(theirs)
    counted = (ours != 0) & theirs.isfinite()
    return bool((ours - theirs)[counted].abs().median() < 0.2 * ours[counted].abs().median())


def prepare(cache: str, item: Item) -> Callable[[], Times]:
    graph, restrictions = item.graph, item.options.restrictions._asdict()
    inputs = example_inputs(graph, open_device())
    theirs = peer.warmed_calls(graph, inputs, compiling=True)

    def measure() -> Times:
        plan = fe_tuner.load(graph, on_miss="error", cache=cache, **restrictions)
        for name, call in theirs.items():
            if not computes_the_same(graph, plan(*inputs), call()):
                print(f"{item.name}: {name} gives another result", file=sys.stderr)
        return peer.gpu_times(theirs | {"ours": lambda: plan(*inputs)})

    return measure


def report(path: str, rows: list[tuple[Item, Times]]) -> None:
    sides = list(dict.fromkeys(side for _, times in rows for side in times if side != "ours"))
    print(f"\n{path} on {peer.versions()}; GPU time in us")

    def cells(item: Item, times: Times) -> list[str]:
        best = min((side for side in sides if side in times), key=times.__getitem__, default=None)
        ratio = f"{times[best] / times['ours']:.2f}x {best}" if best else ""
        return [item.name, *(f"{times[side]:.1f}" if side in times else "" for side in (*sides, "ours")), ratio]

    table(["graph", *(f">{side}" for side in sides), ">ours", "against the best"], (cells(*row) for row in rows))
    for bucket in dict.fromkeys(item.bucket for item, _ in rows):
        for side in sides:
            ratios = {i.name: times[side] / times["ours"] for i, times in rows if side in times and i.bucket == bucket}
            worst = min(ratios, key=ratios.__getitem__)
            print(
                f"Against {side}{''.join(f' at {axis} {size}' for axis, size in bucket)}: "
                f"{geometric_mean(ratios.values()):.2f}x, and at worst {ratios[worst]:.2f}x ({worst})"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="workload")
    parser.add_argument("--search", choices=["heuristic", "deep"], default="heuristic")
    parser.add_argument("--cache", help="where the plans are, or will be; by default a temporary folder")
    settings = parser.parse_args()
    workloads = {path: read_workloads([path]) for path in settings.workloads}
    jobs = [item for items in workloads.values() for item in items]
    with tempfile.TemporaryDirectory() as folder:
        cache = settings.cache or folder
        tune = [sys.executable, "-m", "fe_tuner", "tune", *workloads, "--search", settings.search, "--cache", cache]
        subprocess.run(tune, stdout=subprocess.DEVNULL, check=True)
        times = in_turns(functools.partial(prepare, cache), jobs)
    if missing := [item.name for item, found in zip(jobs, times) if found is None]:
        sys.exit("Not measured, since their process died: " + ", ".join(missing))
    for path, items in workloads.items():
        report(path, [(item, times.pop(0)) for item in items])


if __name__ == "__main__":
    main()
