"""How soon a new process ends a model's first training step: with cudnn.benchmark=True, and accelerated instead.

    python benchmarks/first_step.py [--model ResNet-50] [--repeats 3] [--cache PATH]

The clock starts once the model is on the GPU. Files and the driver's cache of compiled kernels are warm for both.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from statistics import median

SIDES = ("PyTorch", "accelerated")


def run_side(side: str, name: str, cache: str) -> list[float]:
    import torch
    from zoo import MODELS, Job

    torch.backends.cudnn.benchmark = side == "PyTorch"
    job = Job(name, True, MODELS[name].large_batch)
    model, x = job.make()
    step = job.step(model, x)
    torch.cuda.synchronize()

    started = time.perf_counter()
    if side == "accelerated":
        import fe_tuner.pytorch
        from fe_tuner.gpu import loader

        loader.frontend(), loader.cupy()
        fe_tuner.pytorch.accelerate(model, on_miss="tune", cache=cache)
    imported = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return [imported - started, time.perf_counter() - imported]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ResNet-50")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", help="where the plans are, or will be; by default a temporary folder")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.side:
        return print(json.dumps(run_side(settings.side, settings.model, settings.cache)))

    with tempfile.TemporaryDirectory() as folder:

        def run(side: str) -> list[float]:
            flags = ["--model", settings.model, "--cache", settings.cache or folder, "--side", side]
            return json.loads(subprocess.run([sys.executable, __file__, *flags], stdout=subprocess.PIPE).stdout)

        for side in SIDES:  # tunes, and fills the driver's cache
            run(side)
        runs = [[run(side) for side in SIDES] for _ in range(settings.repeats)]

    (_, theirs), (imports, ours) = ([median(phase) for phase in zip(*side)] for side in zip(*runs))
    print(f"{settings.model}, median of {settings.repeats} processes. PyTorch's first step: {theirs:.2f} s.")
    print(f"Accelerated: {ours:.2f} s, {theirs / ours:.1f}x sooner. With {imports:.2f} s of imports: ", end="")
    print(f"{theirs / (ours + imports):.1f}x.")


if __name__ == "__main__":
    main()
