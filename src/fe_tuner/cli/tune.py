"""The tune and retune commands."""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..batch import Machine, Row, gpu_machine, stale_work, tune_items
from ..cache import Store, open_store
from ..cache.entry import Entry
from ..errors import ArgumentError
from ..ops import describe
from ..replay import Replay
from ..search.options import Options
from ..workload.expand import Item
from ..workload.reader import overridden, read_workloads
from .output import SOME_FAILED, AsJson, Cache, DeviceNumber, counted, emit, note, printable, reporting, say, table

MaxWorkspace = Annotated[str | None, typer.Option(help="The most workspace that a plan may use, such as 256MiB.")]
Deterministic = Annotated[bool | None, typer.Option(help="Take only plans that give equal bits on every run.")]
Tf32 = Annotated[bool | None, typer.Option(help="Allow TF32 arithmetic in float32 graphs.")]

_SAME_SPEED = 1.03


def tune(
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Workload files.")] = None,
    limit: Annotated[int | None, typer.Option(help="How many working plans to time; 0 for all.")] = None,
    search: Annotated[str | None, typer.Option(help="heuristic, or deep: knobs and equivalent forms too.")] = None,
    budget: Annotated[str | None, typer.Option(help="Time per graph, such as 30s.")] = None,
    max_workspace: MaxWorkspace = None,
    deterministic: Deterministic = None,
    tf32: Tf32 = None,
    forms: Annotated[bool | None, typer.Option(help="Let a deep search try equivalent forms.")] = None,
    constant_weights: Annotated[bool | None, typer.Option(help="Do not count what bind does once.")] = None,
    cold_l2: Annotated[bool | None, typer.Option(help="Empty the L2 cache before each timed run.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Search again where a plan is stored.")] = False,
    replay: Annotated[bool, typer.Option("--replay", help="Play back recorded searches; needs no GPU.")] = False,
    device: DeviceNumber = None,
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Tune every graph of a workload, and store the plans. Flags override the file."""
    with reporting(as_json):
        overrides: dict[str, Any] = {"limit": limit, "search": search, "budget": budget, "max_workspace": max_workspace}
        overrides |= {"deterministic": deterministic, "tf32": tf32, "force": force or None}
        overrides |= {"forms": forms, "constant_weights": constant_weights, "cold_l2": cold_l2}
        if not files and not replay:
            raise ArgumentError("give a workload file, such as configs/resnet50.yaml, or --replay")
        items = read_workloads(files or [], overrides)
        store = open_store(cache)
        if replay:
            recorded = Replay()
            machine = Machine(recorded.platform, recorded.open_bench)
            demonstration = [Item(data["name"], graph, Options()) for graph, data in recorded.recordings.items()]
            items = items or overridden(demonstration, overrides)
        else:
            machine = gpu_machine(device)
        rows = _run(items, machine, store)
        if as_json:
            emit([_row_json(row, replay) for row in rows])
        else:
            _show(rows, machine, store)
        _exit_on_failures(rows)


def _run(items: Sequence[Item], machine: Machine, store: Store) -> list[Row]:
    rows: list[Row] = []
    live = sys.stderr.isatty()
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not live) as progress:
        task = progress.add_task("", total=len(items))
        for row in tune_items(items, machine, store):
            rows.append(row)
            progress.update(task, advance=1, description=printable(row.item.name))
            if not live:
                note(f"[{len(rows)}/{len(items)}] {printable(row.item.name)}: {_status(row)}")
    return rows


def _status(row: Row) -> str:
    return "failed" if row.failure else "tuned" if row.fresh else "cache"


def _exit_on_failures(rows: Sequence[Row]) -> None:
    failed = [row for row in rows if row.failure]
    for row in failed:
        note(f"error: {printable(row.item.name)}: {row.failure}")
    if failed:
        raise typer.Exit(SOME_FAILED)


def _figures(entry: Entry) -> dict[str, Any]:
    result = entry.result
    return {
        "plan": str(result.program),
        "time_us": result.time_us,
        "default_time_us": result.default_time_us,
        "speedup": result.default_time_us / result.time_us,
        "workspace_bytes": result.built.needs.max_workspace,
        "check": result.built.check,
        "numerical_error": result.error,
        "tried": result.effort.tried,
        "rejected": sum(trial.rejected for trial in result.trials),
        "caveats": result.caveats,
        "gpu": entry.platform.gpu.model,
    }


def _row_json(row: Row, replay: bool) -> dict[str, Any]:
    graph = row.item.graph
    head = {"name": row.item.name, "op": graph.op, "key": graph.key, "source": _status(row), "replay": replay}
    return head | {"seconds": row.seconds, "error": row.failure} | (_figures(row.entry) if row.entry else {})


def _show(rows: Sequence[Row], machine: Machine, store: Store) -> None:
    def cells(row: Row) -> list[object]:
        if row.entry is None:
            return [row.item.name, *[None] * 5, _status(row)]
        figures = _figures(row.entry)
        times = (f"{figures['default_time_us']:.1f}", f"{figures['time_us']:.1f}", f"{figures['speedup']:.2f}x")
        return [row.item.name, *times, figures["tried"], figures["rejected"], _status(row)]

    gpu, software, kind = machine.platform
    if kind == "replay":
        say(f"REPLAY of searches recorded on {gpu.model} with {software}.")
        say("No GPU ran just now, and these results can never be served.\n")
    else:
        say(f"{gpu.model}, {software}\n")
    table(["graph", ">first guess (us)", ">tuned (us)", ">speed-up", ">tried", ">rejected", "source"], map(cells, rows))
    statuses = [_status(row) for row in rows]
    say(
        f"\n{statuses.count('tuned')} tuned, {statuses.count('cache')} from the cache, {statuses.count('failed')} "
        f"failed, in {sum(row.seconds for row in rows):.1f} s. Cache: {store.location}"
    )
    if speedups := [_figures(row.entry)["speedup"] for row in rows if row.entry]:
        say(f"Speed-up over cuDNN's first guess, geometric mean: {geometric_mean(speedups):.2f}x")


def retune(device: DeviceNumber = None, cache: Cache = None, as_json: AsJson = False) -> None:
    """Tune again what an upgrade made stale. The old entries are kept."""
    with reporting(as_json):
        store, machine = open_store(cache), gpu_machine(device)
        work = stale_work(store, machine.platform)
        for old, item in work:
            if item is None:
                note(f"warning: {describe(old.problem)} is stale; run fe_tuner.tune on that pygraph again")
        rows = _run([item for _, item in work if item], machine, store)
        changes = [change(old, row) for old, row in zip((old for old, item in work if item), rows)]
        if as_json:
            emit(changes)
        else:
            show_changes(changes)
        _exit_on_failures(rows)


def change(old: Entry, row: Row) -> dict[str, Any]:
    before = {**_figures(old), "software": str(old.platform.software)}
    result = {"name": row.item.name, "key": old.key, "before": before, "error": row.failure}
    if row.entry is None:
        return result | {"after": None, "speed": "failed", "error_changed": False}
    after = {**_figures(row.entry), "software": str(row.entry.platform.software)}
    ratio = before["time_us"] / after["time_us"]
    speed = "faster" if ratio > _SAME_SPEED else "slower" if ratio < 1 / _SAME_SPEED else "same"
    least, most = sorted(figures["numerical_error"] or 0.0 for figures in (before, after))
    return result | {"after": after, "speed": speed, "error_changed": most > 1.5 * least}


def show_changes(changes: Sequence[dict[str, Any]]) -> None:
    def cells(change: dict[str, Any]) -> list[object]:
        sides = (change["before"], change["after"])
        times = [side and f"{side['time_us']:.1f}" for side in sides]
        errors = [side and f"{side['numerical_error'] or 0:.1e}" for side in sides]
        return [change["name"], *times, change["speed"], *errors, "changed" if change["error_changed"] else ""]

    if changes:
        headings = ["graph", ">before (us)", ">after (us)", "speed", ">error before", ">error after", ""]
        table(headings, map(cells, changes))
    speeds = [change["speed"] for change in changes]
    summary = ", ".join(f"{speeds.count(speed)} {speed}" for speed in ("faster", "same", "slower", "failed"))
    say(
        f"{counted(len(changes), 'stale plan')} tuned again: {summary}" if changes else "Nothing is stale for this GPU."
    )
