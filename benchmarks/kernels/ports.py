"""Each family's best CUDA kernel beside its best port to Triton, checked and timed as in a search.

    python -m benchmarks.kernels.ports [WORKLOAD...] [--family NAME]... [--out ports.jsonl] [--seconds 95]

The file has a line of JSON for each candidate, and grows layer by layer. Where a program has a step of cuDNN's, "alone"
is the time of our kernels without it. With `--compile-for 9.0` it only compiles, and needs no GPU.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from benchmarks.kernels.families import FAMILIES
from fe_tuner.cli.output import table
from fe_tuner.errors import SetupError
from fe_tuner.gpu.measure.bench import GraphBench, open_graph_bench
from fe_tuner.gpu.runtime import compiler
from fe_tuner.gpu.system.device import open_device
from fe_tuner.hardware import Gpu
from fe_tuner.ops import Graph
from fe_tuner.ops.conv.graph import Convolution
from fe_tuner.ops.kernel import Kernel
from fe_tuner.program import Choice, Program
from fe_tuner.search.options import Options
from fe_tuner.workload.expand import Item
from fe_tuner.workload.reader import read_workloads

_PROCESSES = multiprocessing.get_context("spawn")
_ROUNDS, _LAYER_SECONDS, _MOST_ATTEMPTS = 5, 30, 3
_ALONE = Choice.of("alone", "our kernels alone")


class Compiled(NamedTuple):
    blob: bytes
    seconds: float
    fault: str = ""


@dataclasses.dataclass
class Result:
    family: str
    side: str
    rank: int  # from 1
    program: Program
    outcome: str = "untried"
    reason: str = ""
    compile_s: float = 0.0
    us: float | None = None
    alone_us: float | None = None

    def to_json(self, item: Item) -> dict[str, Any]:
        layer = {"layer": item.name, "op": item.graph.op, "arguments": item.graph.arguments}
        choices = [{"kind": choice.kind, **dict(choice.parameters)} for choice in self.program.choices]
        launches = [(kernel.name, kernel.blocks, kernel.threads) for kernel in self.program.kernels]
        return layer | vars(self) | {"program": str(self.program), "choices": choices, "launches": launches}


def candidates(item: Item, gpu: Gpu, families: Sequence[str]) -> Iterator[Result]:
    for family in families:
        for side, programs in FAMILIES[family]._asdict().items():
            try:
                for rank, program in enumerate(programs(item.graph, gpu, item.options.constant_weights), 1):
                    yield Result(family, side, rank, program)
            except Exception as error:  # noqa: BLE001
                print(f"{item.name}: {family} in {side} failed to list its candidates: {error!r}")


def kernels_of(graph: Graph, program: Program) -> list[Kernel]:
    """With the mending that its check is known to add."""
    mending = program.spreads_nonfinite and isinstance(graph, Convolution) and program.mended(graph).mending
    return [*program.kernels, mending] if mending else program.kernels


def compile_one(job: tuple[Kernel, str]) -> Compiled:
    start = time.perf_counter()
    try:
        return Compiled(compiler.compile_kernel(*job), time.perf_counter() - start)
    except Exception as error:  # noqa: BLE001
        return Compiled(b"", 0.0, repr(error)[-300:])


def compile_all(layers: Sequence[tuple[Item, list[Result]]], capability: str) -> dict[str, Compiled]:
    """By source. It takes processes, since Triton holds the GIL, and ends before any timing starts."""
    kernels = {
        kernel.source: kernel
        for item, results in layers
        for result in results
        for kernel in kernels_of(item.graph, result.program)
    }
    with _PROCESSES.Pool(len(os.sched_getaffinity(0))) as pool:
        compiled = dict(zip(kernels, pool.map(compile_one, [(each, capability) for each in kernels.values()], 1)))
    for _, results in layers:
        for result in results:
            own = [compiled[kernel.source] for kernel in result.program.kernels]
            result.compile_s = sum(each.seconds for each in own)
            if fault := next((each.fault for each in own if each.fault), ""):
                result.outcome, result.reason = "build", fault
    for language in ("cuda", "triton"):
        if seconds := [compiled[source].seconds for source, each in kernels.items() if each.language == language]:
            print(f"{language}: {len(seconds)} kernels, median {median(seconds):.2f} s, most {max(seconds):.2f} s")
    return compiled


def check(bench: GraphBench, result: Result) -> None:
    if result.program.uses_cudnn:
        inner = result.program.cudnn_step.graph
        if not inner or not (plans := bench.listed(inner)):
            result.outcome, result.reason = "build", "cuDNN lists no plan for its inner graph"
            return
        result.program = result.program.with_plan(plans[0])
    trial = bench.check(result.program)
    result.outcome, result.reason = trial.outcome, trial.reason


def time_all(bench: GraphBench, results: Sequence[Result]) -> None:
    """All in turns, so that both sides meet the same clocks."""
    alone = {
        result.program: result.program._replace(steps=tuple(result.program.kernels), choices=(_ALONE,))
        for result in results
        if result.program.uses_cudnn
    }
    programs = list(dict.fromkeys([*(result.program for result in results), *alone.values()]))
    times = dict(zip(programs, map(median, bench.time(programs, _ROUNDS)))) if programs else {}
    for result in results:
        result.us, result.alone_us = times[result.program], times[alone.get(result.program, result.program)]


def measure(graph: Graph, options: Options, results: list[Result], blobs: dict[str, bytes]) -> list[Result]:
    """Runs in the GPU's process. It ends early at a candidate that breaks the context, whose outcome is "crash"."""
    device = open_device()
    compiler.handed_over.update({(source, device.platform.gpu.capability): blob for source, blob in blobs.items()})
    with open_graph_bench(device, graph, options) as bench:
        assert isinstance(bench, GraphBench)
        for result in results:
            try:
                if result.outcome in ("untried", "ok"):
                    check(bench, result)
            except SetupError as error:
                result.outcome, result.reason = "crash", str(error)
                return results
        time_all(bench, [result for result in results if result.outcome == "ok"])
    return results


def own_gpu() -> Gpu:
    return open_device().platform.gpu


class GpuProcess:
    """A process that is replaced when a candidate breaks its context or hangs."""

    def __init__(self) -> None:
        self.pool = _PROCESSES.Pool(1)

    def restart(self) -> None:
        self.pool.terminate()
        self.pool = _PROCESSES.Pool(1)

    def measured(self, item: Item, results: list[Result], compiled: dict[str, Compiled]) -> list[Result]:
        sources = {kernel.source for result in results for kernel in kernels_of(item.graph, result.program)}
        blobs = {source: compiled[source].blob for source in sources}
        for _ in range(_MOST_ATTEMPTS):
            crashes = sum(result.outcome == "crash" for result in results)
            try:
                job = self.pool.apply_async(measure, (item.graph, item.options, results, blobs))
                results = job.get(_LAYER_SECONDS)
            except Exception as error:  # noqa: BLE001
                print(f"{item.name} failed: {error!r}")
                self.restart()
                break
            if sum(result.outcome == "crash" for result in results) == crashes:
                break
            self.restart()
        return results


def best_of_each_side(results: Sequence[Result]) -> Iterator[tuple[Result, Result]]:
    for family in FAMILIES:
        timed = sorted((each for each in results if each.family == family and each.us), key=lambda each: each.us or 0)
        cuda, ports = (
            next((each for each in timed if each.side == "cuda"), None),
            [each for each in timed if each.side == "port"],
        )
        if cuda and cuda.program.uses_cudnn:  # another form's copies would be other work
            ports = [each for each in ports if each.rank == cuda.rank]
        if cuda and ports:
            yield cuda, ports[0]


def ratios(cuda: Result, port: Result) -> tuple[float, float]:
    """The port's time over CUDA's: in all, and alone."""
    assert cuda.us and port.us and cuda.alone_us and port.alone_us
    return port.us / cuda.us, port.alone_us / cuda.alone_us


def report(pairs: Sequence[tuple[str, Result, Result]]) -> None:
    def cells(name: str, cuda: Result, port: Result) -> list[object]:
        numbers = (f"{number:.2f}" for number in (cuda.us, port.us, *ratios(cuda, port)))
        return [name, port.family, *numbers, port.rank, port.program.form]

    headings = ["layer", "family", ">CUDA us", ">port us", ">port/CUDA", ">alone", ">rank", "the port's best"]
    table(headings, [cells(*pair) for pair in pairs])
    for family in FAMILIES:
        if found := [ratios(cuda, port) for _, cuda, port in pairs if port.family == family]:
            whole, alone = map(geometric_mean, zip(*found))
            print(
                f"{family}: {whole:.3f} of CUDA's time ({alone:.3f} alone), the geometric mean of {len(found)} layers"
            )


def print_faults(item: Item, results: Sequence[Result]) -> None:
    for each in results:
        if each.outcome not in ("ok", "untried"):
            print(f"{item.name}: {each.side}, {each.program}: {each.outcome}, {each.reason}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[Path(__file__).with_suffix(".yaml")])
    parser.add_argument("--family", action="append", choices=list(FAMILIES))
    parser.add_argument("--out", type=Path, default=Path("ports.jsonl"))
    parser.add_argument("--seconds", type=float, default=95, help="after which no more layers are started")
    parser.add_argument("--compile-for", metavar="CAPABILITY")
    settings, start = parser.parse_args(), time.monotonic()
    items, process = read_workloads(settings.workloads), GpuProcess()
    try:
        gpu = Gpu("no GPU", settings.compile_for, 132) if settings.compile_for else process.pool.apply(own_gpu)
        layers = [(item, list(candidates(item, gpu, settings.family or list(FAMILIES)))) for item in items]
        layers = [(item, results) for item, results in layers if results]
        compiled = compile_all(layers, gpu.capability)
        print(f"{gpu}: compiled after {time.monotonic() - start:.0f} s", flush=True)
        pairs = []
        with settings.out.open("w") as file:
            for item, results in layers:
                if time.monotonic() - start > settings.seconds:
                    print(f"{item.name}: left out, since the time is up")
                elif not settings.compile_for:
                    results = process.measured(item, results, compiled)
                file.writelines(json.dumps(result.to_json(item)) + "\n" for result in results)
                file.flush()
                print_faults(item, results)
                for cuda, port in best_of_each_side(results):
                    print(f"{item.name}, {port.family}: {cuda.us:.2f} us in CUDA, {port.us:.2f} ported", flush=True)
                    pairs.append((item.name, cuda, port))
        report(pairs)
    finally:
        process.pool.terminate()


if __name__ == "__main__":
    main()
