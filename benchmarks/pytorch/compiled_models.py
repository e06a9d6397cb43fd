"""Whole models under torch.compile: Inductor against the backend, called and in a CUDA graph of the caller's.

    python -m benchmarks.pytorch.compiled_models [--contests constant live training max-autotune] [--only NAME...]
        [--reduce-overhead] [--limits] [--json FILE [--resume]]

  constant      inference in float16: `freezing` against `constant_weights=True`
  max-autotune  the same, with Inductor's mode of that name
  live          inference in float16: plain Inductor against the backend's defaults
  training      steps under bfloat16 autocast, with SGD

Inductor has cudnn.benchmark=True. The models compile side by side, where searches take turns on the GPU. Each is
timed as soon as it is ready, its sides in turns, while the other processes are suspended.
"""

import argparse
import copy
import functools
import json
import re
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch._inductor.config
from torch._inductor import cudagraph_trees  # which works only in the thread that first imports it

import fe_tuner.pytorch
from benchmarks import peer
from benchmarks.pytorch import errors, layer_limits
from benchmarks.pytorch.zoo import MODELS, Job
from benchmarks.turns import in_turns
from fe_tuner.cli.output import table
from fe_tuner.files import locked
from fe_tuner.gpu.measure.bench import GpuBench
from fe_tuner.pytorch import comparing
from fe_tuner.pytorch.benchmarking.steps import Step, captured, marked, peak_bytes, timing
from fe_tuner.workers import ahead, triton_pool

CONTESTS = ("constant", "max-autotune", "live", "training")
_TIMING_S = 0.8  # at most, for each comparison
# The first pattern that fits a kernel's name gives its kind.
_KINDS = {
    "Inductor's": "^triton_",
    "norms": "^(norm_|group_norm|gradient_)",
    "attention": "sdpa|fmha|flash",
    "copies and epilogues": "^rearrange|^epilogue|nchwToNhwc|nhwcToNchw|Padding|[Tt]ransform|Memset|Memcpy|at::native",
    "products": "",
}


class Task(NamedTuple):
    job: Job
    contest: str
    options: dict[str, Any]
    reduce_overhead: bool
    limits: bool


def _turn_on_the_gpu(folder: str) -> AbstractContextManager[bool]:
    return locked(Path(folder, "gpu.lock"), 600)


@functools.cache
def _set_up(folder: str) -> None:
    def alone(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            has_the_turn = threading.current_thread() is threading.main_thread()  # which only measures
            with nullcontext() if has_the_turn else _turn_on_the_gpu(folder):
                return function(*arguments)

        return run

    GpuBench.time, comparing.gpu_times = alone(GpuBench.time), alone(comparing.gpu_times)
    ahead.start = lambda device, searches: None  # the cores are busy with the other models
    triton_pool.spare_cores = lambda: 2
    torch._dynamo.config.recompile_limit = 64


def kernel_times(step: Step) -> Counter[str]:
    """µs by kernel. One that starts early is counted from the end of the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    times, last = Counter[str](), 0.0
    for event in sorted(kernels, key=lambda event: event.time_range.end):
        times[event.name] += event.time_range.end - max(last, event.time_range.start)
        last = event.time_range.end
    return times


def _reducing_overhead(job: Job, model: torch.nn.Module, x: torch.Tensor) -> Step:
    """Compile a step in that mode. Its first call makes no graph, since those belong to the thread that measures."""
    step = marked(job.step(torch.compile(copy.deepcopy(model), dynamic=False, mode="reduce-overhead"), x))
    with patch.object(cudagraph_trees, "is_cudagraph_capture_sizes", lambda sizes: False):
        step()
    return step


def _warmed_up(step: Step) -> Step:
    for _ in range(3):
        step()
    return step


def _peak_from_nothing(step: Step) -> int:
    """On another stream, where the step can fill no gaps between the model's tensors."""
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    with torch.cuda.stream(torch.cuda.Stream()):
        peak = peak_bytes(step)
    torch.cuda.empty_cache()
    return peak


def prepare(folder: str, rows: Path, task: Task) -> Callable[[], None]:
    """Compile both sides. The result measures them, and adds a line to the file `rows`."""
    _set_up(folder)
    (job, contest, options, *_), frozen = task, task.contest in ("constant", "max-autotune")
    model, x = job.make(built := job.build())
    twin, mode = copy.deepcopy(model), "max-autotune-no-cudagraphs" if contest == "max-autotune" else None
    compiled = {
        "Inductor": torch.compile(twin, dynamic=False, mode=mode),
        "ours": torch.compile(model, dynamic=False, backend="fe_tuner", options=options | {"constant_weights": frozen}),
    }
    theirs, ours = (job.step(each, x) for each in compiled.values())
    first, sides = {}, [("ours", ours), ("Inductor", theirs)]
    for side, step in sides if job.batch == 1 else reversed(sides):  # so that not all jobs queue for the GPU at once
        started = time.perf_counter()
        with torch._inductor.config.patch(freezing=frozen and side == "Inductor"):
            first[side] = step()
        print(f"{job}, {contest}: {side} is compiled after {time.perf_counter() - started:.0f} s", file=sys.stderr)
    found: dict[str, Any] = {"model": job.name, "batch": job.batch, "contest": contest, "versions": peer.versions()}
    if job.batch == 1 and not job.training:
        found["errors"] = _guarded(errors.in_inference, job, built, model, x, first) or {}
    is_reduced = task.reduce_overhead and not frozen
    reduced = [step] if is_reduced and (step := _guarded(_reducing_overhead, job, twin, x)) else []
    del first, built
    torch.cuda.empty_cache()

    def measure() -> None:
        theirs()  # first, since cuDNN's benchmark cannot run while reduce-overhead records
        others = [step for step in reduced if _guarded(_warmed_up, step)]
        held = sum(tensor.nbytes for tensor in (x, *model.parameters(), *model.buffers()))
        found["peak_bytes"] = {"Inductor": held + _peak_from_nothing(theirs), "ours": held + _peak_from_nothing(ours)}
        found["called"] = timing([*others, theirs, ours], 12, _TIMING_S)._asdict()
        found["regions"] = fe_tuner.pytorch.summary(model).regions
        replays = [captured(theirs), captured(ours)]
        found["graph"] = timing(replays, 2, _TIMING_S)._asdict()
        found["kernels"] = {
            side: _guarded(kernel_times, step) or {} for side, step in zip(("Inductor", "ours"), replays)
        }
        if task.limits and contest == "constant" and job.batch > 1:
            found["layers"] = _guarded(layer_limits.measure, ours)
        if job.batch == 1 and job.training:  # last, since replay times a step's first calls
            torch.backends.cudnn.benchmark = False
            found["errors"] = _guarded(errors.in_training, job, x, compiled) or {}
        with open(rows, "a") as file:
            print(json.dumps(found | {"summary": list(fe_tuner.pytorch.summary(model))}), file=file)

    return measure


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    """A failure is printed, and costs only its own figures."""
    try:
        return function(*arguments)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        return None


def _prepare_guarded(folder: str, rows: Path, tasks: list[Task]) -> Callable[[], Any]:
    measures = [_guarded(prepare, folder, rows, task) for task in tasks]
    return lambda: [_guarded(measure) for measure in measures if measure]


def shares(times: dict[str, float]) -> str:
    kinds = Counter[str]()
    for name, time_us in times.items():
        kinds[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))] += time_us
    return ", ".join(f"{kind} {time_us / kinds.total():.0%}" for kind, time_us in kinds.most_common())


def _report_replay(rows: list[dict[str, Any]]) -> None:
    def figures(row: dict[str, Any]) -> list[float]:
        ours_ms, peaks = row["called"]["ours_ms"], row["peak_bytes"]
        memory = peaks["ours"] / peaks["Inductor"]
        return [ours_ms / row["graph"]["ours_ms"], memory, *(ms / ours_ms for ms in row["called"]["others_ms"])]

    def cells(row: dict[str, Any]) -> list[object]:
        replayed = f"{sum(is_replayed for _, is_replayed, _ in row['regions'])} of {len(row['regions'])}"
        return [row["model"], row["batch"], replayed, *(f"{figure:.2f}x" for figure in figures(row)), ""][:6]

    headings = ["model", ">batch", ">replayed", ">called / in a graph", ">memory", ">gain over reduce-overhead"]
    table(headings, map(cells, rows))


def report(rows: list[dict[str, Any]]) -> None:
    def cells(found: dict[str, float]) -> list[str]:
        return [f"{found['pytorch_ms']:.3f}", f"{found['ours_ms']:.3f}", f"{found['gain']:.2f}x"]

    for contest in CONTESTS:
        if not (own := [row for row in rows if row["contest"] == contest]):
            continue
        print(f"\n{contest}; ms in a CUDA graph, and then called")
        headings = ["model", ">batch", *[">Inductor", ">ours", ">gain"] * 2]
        table(headings, ([row["model"], row["batch"], *cells(row["graph"]), *cells(row["called"])] for row in own))
        for way in ("graph", "called"):
            gains = [row[way]["gain"] for row in own if MODELS[row["model"]].convolutional]
            worst = min(row[way]["gain"] for row in own)
            print(f"{way}: {geometric_mean(gains or [1]):.3f}x on the convolutional models; at worst {worst:.3f}x")
        _report_replay(own)
        for row in own:
            for name, found in row.get("errors", {}).items():
                print(f"{row['model']}, {name}:", ", ".join(f"{side} {e:.2e}" for side, e in found.items()))
            if row["batch"] > 1:
                print(f"{row['model']}, our kernels:", shares(row["kernels"]["ours"]))
        layer_limits.report({row["model"]: row["layers"] for row in own if row.get("layers")})


def _rows(file: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, file.read_text().splitlines())
    return sorted(rows, key=lambda row: (list(MODELS).index(row["model"]), row["batch"]))


def _unmeasured(tasks: list[Task], rows: list[dict[str, Any]]) -> list[Task]:
    measured = {(row["model"], row["batch"], row["contest"]) for row in rows}
    return [task for task in tasks if (task.job.name, task.job.batch, task.contest) not in measured]


@functools.cache
def _weights(name: str) -> int:
    """How many tensors the model has. Its time to compile grows with them."""
    with torch.device("meta"):
        return len(list(MODELS[name].build().parameters()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS)[:10], metavar="NAME")
    parser.add_argument("--contests", nargs="+", choices=CONTESTS, default=["constant"])
    parser.add_argument("--batches", nargs="+", default=["1", "large"], metavar="BATCH", help="numbers, or large")
    parser.add_argument(
        "--reduce-overhead", action="store_true", help="also call Inductor in that mode, unless it is frozen"
    )
    parser.add_argument("--limits", action="store_true", help="also time each layer beside the GPU's limit")
    parser.add_argument("--cache", help="where the plans are, or will be; by default a temporary folder")
    parser.add_argument(
        "--json", type=Path, help="write every figure here too, a line for each model as it is measured"
    )
    parser.add_argument("--resume", action="store_true", help="keep that file's lines, and measure only what it lacks")
    parser.add_argument(
        "--patience", type=float, default=3600, help="leave out what is not compiled after these seconds"
    )
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tasks = [
            Task(
                Job(name, contest == "training", batch),
                contest,
                {"cache": settings.cache or folder},
                settings.reduce_overhead,
                settings.limits,
            )
            for contest in settings.contests
            for name in settings.only
            for batch in (MODELS[name].large_batch if size == "large" else int(size) for size in settings.batches)
        ]
        file = settings.json or Path(folder, "rows.jsonl")
        file.open("a" if settings.resume else "w").close()
        tasks = _unmeasured(tasks, _rows(file))
        # One process takes all contests of a job, which share their plans and cuDNN's choices.
        jobs = sorted({task.job for task in tasks}, key=lambda job: (not job.training, -_weights(job.name), job))
        by_job = [[task for task in tasks if task.job == job] for job in jobs]
        turn = functools.partial(_turn_on_the_gpu, folder)
        in_turns(functools.partial(_prepare_guarded, folder, file), by_job, turn, settings.patience)
        rows = _rows(file)
    print(peer.versions())
    report(rows)
    if missing := [f"{job}, {contest}" for job, contest, *_ in _unmeasured(tasks, rows)]:
        sys.exit("Not measured: " + "; ".join(missing))


if __name__ == "__main__":
    main()
