"""What one call costs the host: a plan, a bound plan, and PyTorch's conv2d on the same tensors.

    python -m benchmarks.plans.calls

Calls are made in short runs on an empty queue, so that the host never waits for the GPU.
"""

import itertools
import tempfile
import time
from statistics import geometric_mean, median

import torch

import fe_tuner
from benchmarks import peer
from fe_tuner.cli.output import table

CALLS, ROUNDS = 50, 60
# Layers of ResNet-50 at batch 1, where the call is most of the latency.
LAYERS = {
    "7x7 stem": {"x": (1, 3, 224, 224), "w": (64, 3, 7, 7), "stride": 2, "padding": 3},
    "3x3 at 56": {"x": (1, 64, 56, 56), "w": (64, 64, 3, 3), "padding": 1},
    "1x1 at 28": {"x": (1, 512, 28, 28), "w": (128, 512, 1, 1)},
    "3x3 at 14": {"x": (1, 256, 14, 14), "w": (256, 256, 3, 3), "padding": 1},
    "1x1 at 7": {"x": (1, 512, 7, 7), "w": (2048, 512, 1, 1)},
}


def host_us(calls: list[peer.Call]) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples):
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(CALLS):
                call()
            times.append((time.perf_counter() - started) / CALLS * 1e6)
    return [median(times) for times in samples]


def measure(graph: fe_tuner.Graph, cache: str) -> list[float]:
    import cupy

    plan = fe_tuner.tune(graph, cache=cache)
    x, w = peer.random_inputs(graph)
    cupy_x, cupy_w = cupy.from_dlpack(x), cupy.from_dlpack(w)
    conv2d, stride, padding = torch.nn.functional.conv2d, graph.stride[0], graph.padding[0][0]
    # More sets of addresses than a plan keeps count of, so that none comes back often enough for a CUDA graph.
    pool = torch.zeros(x.numel() + 128 * 4096, dtype=x.dtype, device="cuda")
    views = itertools.cycle([pool[128 * n :].as_strided(x.shape, x.stride()) for n in range(4096)])
    calls = [
        lambda: conv2d(x, w, None, stride, padding),
        lambda: plan(x, w),
        lambda: plan(cupy_x, cupy_w),
        plan.bind(x, w),
        lambda: conv2d(next(views), w, None, stride, padding),
        lambda: plan(next(views), w),
    ]
    with torch.inference_mode():  # PyTorch at its cheapest
        return host_us(calls)


def main() -> None:
    torch.backends.cudnn.benchmark = True
    print(f"{peer.versions()}; host us per call, and its share of conv2d's; median of {ROUNDS} runs of {CALLS}")
    with tempfile.TemporaryDirectory() as cache:
        rows = {
            f"{name}, {layout}": measure(fe_tuner.conv(**layer, layout=layout), cache)
            for layout in ("nhwc", "nchw")
            for name, layer in LAYERS.items()
        }
    rows["geometric mean"] = [geometric_mean(column) for column in zip(*rows.values())]

    def cells(theirs: float, *ours: float) -> list[str]:
        return [f"{theirs:.1f}", *(f"{time:.1f} ({time / theirs:.2f})" for time in ours)]

    table(
        ["layer", ">conv2d", ">plan", ">on CuPy", ">bound", ">conv2d on new addresses", ">plan"],
        ([name, *cells(*times[:4]), *cells(*times[4:])] for name, times in rows.items()),
    )


if __name__ == "__main__":
    main()
