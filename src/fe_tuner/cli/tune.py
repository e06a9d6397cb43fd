"""The tune command."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import typer

from ..batch.cluster import Cluster, connect
from ..batch.machines import gpu_machine, gpu_machines, replay_machine
from ..batch.replay import Replay
from ..batch.work import Row, jobs_for, shard_of
from ..cache import Store, open_store
from ..errors import ArgumentError
from ..search.options import Options
from ..workload.expand import Item
from ..workload.reader import overridden, read_workloads
from .batch import Devices, exit_on_failures, figures_of, follow, run_locally, status
from .csv_file import require_place, write_csv
from .output import AsJson, Cache, counted, emit, note, reporting, say, table

MaxWorkspace = Annotated[str | None, typer.Option(help="The most workspace that a plan may use, such as 256MiB.")]
Deterministic = Annotated[bool | None, typer.Option(help="Take only plans that give equal bits on every run.")]
Tf32 = Annotated[bool | None, typer.Option(help="Allow TF32 arithmetic in float32 graphs.")]
Forms = Annotated[bool | None, typer.Option(help="Allow equivalent forms and our own kernels.")]
ConstantWeights = Annotated[bool | None, typer.Option(help="Allow plans that prepare their weights once, in bind.")]


def tune(
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Workload files.")] = None,
    limit: Annotated[int | None, typer.Option(help="How many working candidates to time; 0 for all.")] = None,
    search: Annotated[str | None, typer.Option(help="heuristic, or deep: every form, and the engines' knobs.")] = None,
    budget: Annotated[str | None, typer.Option(help="Time per graph, such as 30s.")] = None,
    max_workspace: MaxWorkspace = None,
    deterministic: Deterministic = None,
    tf32: Tf32 = None,
    forms: Forms = None,
    constant_weights: ConstantWeights = None,
    cold_l2: Annotated[bool | None, typer.Option(help="Empty the L2 cache before each timed run.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Search again where a plan is stored.")] = False,
    replay: Annotated[bool, typer.Option("--replay", help="Play back recorded searches; needs no GPU.")] = False,
    devices: Devices = "0",
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Tune on this Dask cluster.")] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Tune only this part of the graphs.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results as CSV.")] = None,
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Tune every graph of a workload, and store the plans. Flags override the file."""
    with reporting(as_json), contextlib.ExitStack() as stack:
        overrides: dict[str, Any] = {"limit": limit, "search": search, "budget": budget, "max_workspace": max_workspace}
        overrides |= {"deterministic": deterministic, "tf32": tf32, "force": force or None}
        overrides |= {"forms": forms, "constant_weights": constant_weights, "cold_l2": cold_l2}
        if csv:
            require_place(csv)
        if files:
            items = read_workloads(files, overrides)
        elif replay:
            recorded = [Item(data["name"], graph, Options()) for graph, data in Replay().recordings.items()]
            items = overridden(recorded, overrides)
        else:
            raise ArgumentError("give a workload file, such as configs/resnet50.yaml, or --replay")
        if devices != "0" and (scheduler or replay):
            note("warning: --devices has no effect with --scheduler or --replay")
        items = items if shard is None else shard_of(items, shard)
        store, started = open_store(cache), time.perf_counter()
        if scheduler:
            client = stack.enter_context(connect(scheduler))
            cluster = Cluster(client, jobs_for(items), replay_machine if replay else gpu_machine, store)
            rows = follow(cluster.tune(), items, cluster.waiting)
        else:
            rows = run_locally(items, [replay_machine()] if replay else gpu_machines(devices), store)
        if csv:
            write_csv(csv, [_row_json(row) for row in rows])
        if as_json:
            emit([_row_json(row) for row in rows])
        else:
            _show(rows, store, time.perf_counter() - started)
        exit_on_failures(rows)


def _row_json(row: Row) -> dict[str, Any]:
    graph, (gpu, _, kind) = row.item.graph, row.platform
    head = {"name": row.item.name, "op": graph.op, "key": graph.key, "gpu": gpu.model, "source": status(row)}
    outcome = {"replay": kind == "replay", "seconds": row.seconds, "error": row.failure}
    return head | outcome | (figures_of(row.entry) if row.entry else {})


def _cells(row: Row) -> list[object]:
    if row.entry is None:
        return [row.item.name, *[None] * 5, status(row)]
    figures = figures_of(row.entry)
    speedup = ("" if figures["baseline"] == "cuDNN" else "*") + f"{figures['speedup']:.2f}x"
    times = (f"{figures['default_time_us']:.1f}", f"{figures['time_us']:.1f}", speedup)
    return [row.item.name, *times, figures["tried"], figures["rejected"], status(row)]


def _show(rows: Sequence[Row], store: Store, seconds: float) -> None:
    for platform in dict.fromkeys(row.platform for row in rows):
        gpu, software, kind = platform
        if kind == "replay":
            say(f"REPLAY of searches recorded on {gpu.model} with {software}.")
            say("No GPU ran just now, and these results can never be served.\n")
        else:
            say(f"{gpu.model}, {software}\n")
        headings = ["graph", ">first guess (us)", ">tuned (us)", ">speed-up", ">tried", ">rejected", "source"]
        table(headings, (_cells(row) for row in rows if row.platform == platform))
        say("")
    statuses = [status(row) for row in rows]
    say(
        f"{statuses.count('tuned')} tuned, {statuses.count('cache')} from the cache, {statuses.count('failed')} "
        f"failed, in {seconds:.1f} s. Cache: {store.location}"
    )
    _show_mean([figures_of(row.entry) for row in rows if row.entry])


def _show_mean(results: Sequence[dict[str, Any]]) -> None:
    if speedups := [result["speedup"] for result in results if result["baseline"] == "cuDNN"]:
        say(f"Speed-up over cuDNN's first guess, geometric mean: {geometric_mean(speedups):.2f}x")
    if own := len(results) - len(speedups):
        left_out = ", left out of that mean" if speedups else ""
        say(f"* Over fe_tuner's first guess, as cuDNN gave no working plan: {counted(own, 'result')}{left_out}")
