"""How soon a new process ends a model's first training step: with cudnn.benchmark=True, and accelerated instead.

    python -m benchmarks.pytorch.first_step [--model ResNet-50] [--repeats 3] [--cache PATH]

The clock starts once the model is on the GPU. Files and the driver's cache of compiled kernels are warm for both.
"""

import argparse
import time

from benchmarks.processes import Seconds, median_seconds

SIDES = ("PyTorch", "accelerated")


def run_side(settings: argparse.Namespace) -> Seconds:
    side, name, cache = settings.side, settings.model, settings.cache
    import torch

    from benchmarks.pytorch.zoo import MODELS, Job

    torch.backends.cudnn.benchmark = side == "PyTorch"
    job = Job(name, True, MODELS[name].large_batch)
    model, x = job.make()
    step = job.step(model, x)
    torch.cuda.synchronize()

    started = time.perf_counter()
    if side == "accelerated":
        import fe_tuner.pytorch
        from fe_tuner.gpu.system import loader

        loader.frontend(), loader.cupy(), loader.bindings()
        fe_tuner.pytorch.accelerate(model, on_miss="tune", cache=cache)
    imported = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return {"imports": imported - started, "step": time.perf_counter() - imported}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ResNet-50")
    settings, seconds = median_seconds(parser, SIDES, run_side)
    (_, theirs), (imports, ours) = (seconds[side].values() for side in SIDES)
    print(f"{settings.model}, median of {settings.repeats} processes. PyTorch's first step: {theirs:.2f} s.")
    print(f"Accelerated: {ours:.2f} s, {theirs / ours:.1f}x sooner. With {imports:.2f} s of imports: ", end="")
    print(f"{theirs / (ours + imports):.1f}x.")


if __name__ == "__main__":
    main()
