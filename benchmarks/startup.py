"""How soon a new process has run every graph of a workload once: from stored plans, and in PyTorch.

    python benchmarks/startup.py configs/resnet50.yaml [--repeats 3] [--cache PATH]

Every side uses PyTorch's tensors, and has cuDNN's libraries opened with the imports. Files and the driver's cache
of compiled kernels are warm for all.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from statistics import median

SIDES = ("fe_tuner", "PyTorch", "PyTorch benchmark=True")
PHASES = ("imports", "CUDA start-up", "load", "first run")


def run_side(side: str, workload: str, cache: str) -> dict[str, float]:
    started = time.perf_counter()
    import peer
    import torch

    from fe_tuner import preload
    from fe_tuner.gpu import loader
    from fe_tuner.workload.reader import read_workloads

    loader.libraries()
    if side == "fe_tuner":
        loader.frontend(), loader.cupy()
    imported = time.perf_counter()
    torch.zeros(1, device="cuda").item()
    seconds = {"imports": imported - started, "CUDA start-up": time.perf_counter() - imported}

    items = read_workloads([workload])
    inputs = {item.name: peer.random_inputs(item.graph) for item in items}
    if side != "fe_tuner":
        torch.backends.cudnn.benchmark = "benchmark" in side
        calls = [peer.convolution(item.graph, inputs[item.name]) for item in items]
    torch.cuda.synchronize()

    started = time.perf_counter()
    if side == "fe_tuner":
        plans = preload(workload, on_miss="error", cache=cache)
        calls = [lambda name=name: plans[name](*inputs[name]) for name in plans]
    loaded = time.perf_counter()
    for call in calls:
        call()
    torch.cuda.synchronize()
    return seconds | {"load": loaded - started, "first run": time.perf_counter() - loaded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", help="a file of convolutions")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", help="where the plans are, or will be; by default a temporary folder")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.side:
        return print(json.dumps(run_side(settings.side, settings.workload, settings.cache)))

    def output(*arguments: str) -> str:
        return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout

    with tempfile.TemporaryDirectory() as folder:
        where = (settings.workload, "--cache", settings.cache or folder)
        heading = output("-m", "fe_tuner", "tune", *where).splitlines()[0]
        output(__file__, *where, "--side", SIDES[-1])  # fills the driver's cache, so that PyTorch is at its best
        runs = [
            {side: json.loads(output(__file__, *where, "--side", side)) for side in SIDES}
            for _ in range(settings.repeats)
        ]

    from fe_tuner.cli.output import table

    totals = {side: median(run[side]["load"] + run[side]["first run"] for run in runs) for side in SIDES}
    print(f"{heading}; seconds, median of {settings.repeats} processes")
    table(
        ["side", *(f">{phase}" for phase in PHASES), ">load + first run", ">against fe_tuner"],
        (
            [
                side,
                *(f"{median(run[side][phase] for run in runs):.3f}" for phase in PHASES),
                f"{totals[side]:.3f}",
                f"{totals[side] / totals['fe_tuner']:.1f}x",
            ]
            for side in SIDES
        ),
    )


if __name__ == "__main__":
    main()
