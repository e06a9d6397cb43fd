"""What the commands that tune share: progress, and the figures of a result."""

import contextlib
import sys
from collections.abc import Generator, Sequence, Sized
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..batch.local import tune_locally
from ..batch.machines import Machine
from ..batch.work import Row, jobs_for
from ..cache import Store
from ..cache.entry import Entry
from ..workload.expand import Item
from .output import SOME_FAILED, note, printable

Devices = Annotated[str, typer.Option("--devices", "--device", help="The GPUs to use: all, or numbers such as 0,2.")]


def run_locally(items: Sequence[Item], machines: Sequence[Machine], store: Store) -> list[Row]:
    return follow(tune_locally(jobs_for(items), machines, store), items, {machine.platform for machine in machines})


def follow(results: Generator[Row, None, None], items: Sequence[Item], platforms: Sized) -> list[Row]:
    """Show progress, and return the rows in the order of the items. `platforms` may grow meanwhile."""
    rows: list[Row] = []
    live = sys.stderr.isatty()
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    progress = Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not live, speed_estimate_period=600
    )
    with progress, contextlib.closing(results):
        task = progress.add_task("", total=len(items))
        for row in results:
            rows.append(row)
            total = len(items) * len(platforms)
            progress.update(task, advance=1, total=total, description=printable(row.item.name))
            if not live:
                note(f"[{len(rows)}/{total}] {printable(row.item.name)}: {status(row)}")
    places = {id(item): place for place, item in enumerate(items)}
    return sorted(rows, key=lambda row: (row.platform, places[id(row.item)]))


def status(row: Row) -> str:
    return "failed" if row.failure else "tuned" if row.fresh else "cache"


def exit_on_failures(rows: Sequence[Row]) -> None:
    failed = [row for row in rows if row.failure]
    for row in failed:
        note(f"error: {printable(row.item.name)}: {row.failure}")
    if failed:
        raise typer.Exit(SOME_FAILED)


def figures_of(entry: Entry) -> dict[str, Any]:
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
        "rejected": result.effort.rejected,
        "caveats": result.caveats,
        "gpu": entry.platform.gpu.model,
        "baseline": result.baseline,
    }
