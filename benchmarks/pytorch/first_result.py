"""How soon a new process has a compiled model's first result, under Inductor and under the backend.

    python -m benchmarks.pytorch.first_result [--model ResNet-50] [--live | --training]

Each side runs twice: with no cache of any kind, and then with those that it has left. The clock starts once the model
is on the GPU. Weights are constant, and Inductor freezes them, unless they are --live. With --training,
the result is a whole step.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

SIDES = ("inductor", "fe_tuner")
CACHES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "FE_TUNER_CACHE",
)


def seconds_to_first_result(side: str, name: str, live: bool, training: bool) -> float:
    import torch
    import torch._inductor.config

    from benchmarks.pytorch.zoo import MODELS, Job

    job = Job(name, training, MODELS[name].large_batch)
    model, x = job.make()
    torch.cuda.synchronize()
    started = time.perf_counter()
    torch._inductor.config.freezing = side == "inductor" and not live
    options = {"constant_weights": not live} if side == "fe_tuner" else None
    job.step(torch.compile(model, backend=side, options=options), x)()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ResNet-50")
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.side:
        live = settings.live or settings.training
        return print(seconds_to_first_result(settings.side, settings.model, live, settings.training))
    for side in SIDES:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {name: os.path.join(folder, name) for name in CACHES}
            command = [sys.executable, *sys.orig_argv[1:], "--side", side]
            cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
        print(f"{settings.model}, {side}: {cold:.1f} s from nothing, and {warm:.1f} s with its caches warm")


if __name__ == "__main__":
    main()
