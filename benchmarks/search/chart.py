"""Draws the speed-up over PyTorch against the time that a deep search has had.

    python -m benchmarks.search.compare WORKLOAD... --deep --json deep.json
    python -m benchmarks.search.chart docs/speedup.svg deep.json

Each curve follows one search per graph: the best time that it had found by then, scaled so that its last value is
the time that the benchmark measured for the winner. Needs matplotlib.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt


def speedup(row: dict[str, Any], seconds: float) -> float:
    theirs, guess, deep = (row["us"][side][0] for side in ("PyTorch", "first guess", "deep"))
    found = [(when, time) for when, time in row["trials"] if time]
    so_far = [time for when, time in found if when <= seconds]
    if not so_far:
        return theirs / guess
    return theirs / min(guess, min(so_far) * deep / min(time for _, time in found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    settings = parser.parse_args()
    plt.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(7.5, 4.8), layout="constrained")
    times = [step / 50 for step in range(151)]
    for results in (json.loads(path.read_text()) for path in settings.results):
        for name, rows in results["workloads"].items():
            curve = [geometric_mean(speedup(row, seconds) for row in rows) for seconds in times]
            gpu = results["versions"].split(",")[0]
            axes.plot(times, curve, label=f"{name.replace('_', ' ')}, {len(rows)} graphs on {gpu}: {curve[-1]:.2f}x")
    axes.axhline(1, color="gray", linewidth=0.8)
    axes.set(xlabel="seconds of search per graph", ylabel="speed against PyTorch, from Python", xlim=(0, times[-1]))
    figure.legend(frameon=False, loc="outside lower center")
    figure.savefig(settings.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
