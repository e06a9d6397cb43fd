"""How soon a new process has run every graph of a workload once: from stored plans, and in PyTorch.

    python -m benchmarks.plans.startup configs/resnet50.yaml [--repeats 3] [--cache PATH]

Every side uses PyTorch's tensors, and has cuDNN's libraries opened with the imports. Files and the driver's cache
of compiled kernels are warm for all.
"""

import argparse
import time

from benchmarks.processes import Seconds, median_seconds

SIDES = ("fe_tuner", "PyTorch", "PyTorch benchmark=True")
PHASES = ("imports", "CUDA start-up", "load", "first run", "load + first run")


def run_side(settings: argparse.Namespace) -> Seconds:
    side, workload, cache = settings.side, settings.workload, settings.cache
    started = time.perf_counter()
    import torch

    from benchmarks import peer
    from fe_tuner import preload
    from fe_tuner.cache import open_store
    from fe_tuner.gpu.system import loader
    from fe_tuner.workload.reader import read_workloads

    loader.libraries()
    if side == "fe_tuner":
        loader.frontend(), loader.cupy(), loader.bindings()
    imported = time.perf_counter()
    torch.zeros(1, device="cuda").item()
    seconds = {"imports": imported - started, "CUDA start-up": time.perf_counter() - imported}

    if side == "fe_tuner" and not open_store(cache).paths():  # the first process, whose times do not count
        preload(workload, on_miss="tune", cache=cache)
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
    ended = time.perf_counter()
    return seconds | {"load": loaded - started, "first run": ended - loaded, "load + first run": ended - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", help="a file of convolutions")
    settings, seconds = median_seconds(parser, SIDES, run_side)

    from benchmarks import peer
    from fe_tuner.cli.output import table

    print(f"{peer.versions()}; seconds, median of {settings.repeats} processes")
    ours = seconds["fe_tuner"][PHASES[-1]]
    rows = ([side, *(f"{t[p]:.3f}" for p in PHASES), f"{t[PHASES[-1]] / ours:.1f}x"] for side, t in seconds.items())
    table(["side", *(f">{phase}" for phase in PHASES), ">against fe_tuner"], rows)


if __name__ == "__main__":
    main()
