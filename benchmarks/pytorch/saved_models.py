"""What a saved model gives a new process: its first result, its step, sizes that nobody tuned, and swapped weights.

    python -m benchmarks.pytorch.saved_models [--model ResNet-50] [--others 50] [--tuned 5]

One process saves three sizes, with constant weights. Another loads the file with every cache empty. Its clock starts
after the imports, once the model is on the GPU. `--tuned` of the other sizes are then compiled and tuned on their own.
`pytorch.first_result` has the times of `torch.compile` to set beside these.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import geometric_mean, median

import torch

import fe_tuner.pytorch
from benchmarks.pytorch.first_result import CACHES
from benchmarks.pytorch.zoo import Job
from fe_tuner.pytorch.benchmarking.steps import WARM_UP, timing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _images(channels: int, step: int, height: int, width: int) -> torch.Tensor:
    return torch.randn(4, height * step, width * step, channels).permute(0, 3, 1, 2)


# Each makes an input from two numbers in the range of `SIZES`.
INPUTS: dict[str, Callable[[int, int], torch.Tensor]] = {
    "ResNet-50": functools.partial(_images, 3, 32),
    "HiFi-GAN": lambda coarse, fine: torch.randn(1, 32 * coarse + 3 * fine, 80),
    "Diffusion U-Net": functools.partial(_images, 4, 8),
}
SIZES, SAVED = [(first, second) for first in range(4, 13) for second in range(4, 13)], [(7, 7), (4, 6), (12, 10)]


def input_of(name: str, size: tuple[int, int]) -> torch.Tensor:
    return INPUTS[name](*size).to(DEVICE, torch.float16)


def seconds(work: Callable[[], object]) -> float:
    getattr(torch, DEVICE).synchronize()
    started = time.perf_counter()
    work()
    getattr(torch, DEVICE).synchronize()
    return time.perf_counter() - started


def time_over_tuned(fast: torch.nn.Module, model: torch.nn.Module, x: torch.Tensor) -> float:
    with tempfile.TemporaryDirectory() as cache:
        own = torch.compile(
            model, backend="fe_tuner", dynamic=False, options={"constant_weights": True, "cache": cache}
        )
        return timing([functools.partial(fast, x), functools.partial(own, x)], WARM_UP).gain


def serve(model: torch.nn.Module, settings: argparse.Namespace) -> None:
    x, loaded = input_of(settings.model, SAVED[0]), []

    def start() -> None:
        loaded.append(fe_tuner.pytorch.load(model, settings.file))
        loaded[0](x)

    print(f"The first result: {seconds(start):.2f} s")
    [fast], others = loaded, Random(0).sample([size for size in SIZES if size not in SAVED], settings.others)
    waits = [seconds(functools.partial(fast, input_of(settings.model, size))) for size in others]
    print(f"{len(waits)} other sizes' first results: a median of {median(waits):.2f} s, and at most {max(waits):.2f}")
    for weight in model.parameters():
        weight.data *= 1.01
    print(f"Folding all weights again: {seconds(lambda: fe_tuner.pytorch.refresh(fast)):.3f} s")
    if settings.tuned:
        torch.compiler.config.recompile_limit = settings.tuned + 2
        own, *ratios = (
            time_over_tuned(fast, model, input_of(settings.model, size))
            for size in [SAVED[0], *others[: settings.tuned]]
        )
        print(f"Steps, over a fresh compilation's: {own:.3f}x at a saved size, {geometric_mean(ratios):.3f}x at others")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=INPUTS, default="ResNet-50")
    parser.add_argument("--others", type=int, default=50)
    parser.add_argument("--tuned", type=int, default=5)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if not settings.file:
        with tempfile.TemporaryDirectory() as folder:
            for process in ("saving", "serving"):
                caches = {name: os.path.join(folder, process, name) for name in CACHES}
                command = [sys.executable, *sys.orig_argv[1:], "--file", os.path.join(folder, "model.zip")]
                subprocess.run(command, env=os.environ | caches, check=True)
        return
    model, _ = Job(settings.model, False, 1).make(device=DEVICE)
    if settings.file.exists():
        return serve(model, settings)
    examples = [(input_of(settings.model, size),) for size in SAVED]
    took = seconds(lambda: fe_tuner.pytorch.save(model, settings.file, examples, constant_weights=True))
    print(f"{settings.model}, {DEVICE}: saved in {took:.0f} s, as {settings.file.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
