"""The report command. It needs no GPU."""

import os
import zipfile
from pathlib import Path
from typing import Annotated

import typer

from ..cache import open_store
from ..errors import ArgumentError
from ..report.data import collect
from ..report.page import write_page
from ..workload.reader import read_workloads
from .output import AsJson, Cache, counted, emit, note, printable, reporting, say

_MOST_NAMES = 10  # in a warning; the page and the JSON have them all


def report(
    place: Annotated[
        Path | None,
        typer.Argument(metavar="PATH", help="A bundle or a cache folder to read; else the page to write."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page to write.", show_default="report.html")
    ] = None,
    workload: Annotated[
        list[Path] | None, typer.Option(help="Only this file's graphs, under all their names; may be repeated.")
    ] = None,
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained HTML page on the stored plans."""
    with reporting(as_json):
        cache, path = _cache_and_page(place, cache, output)
        data = collect(open_store(cache), read_workloads(workload) if workload else None)
        write_page(path, data)
        rows, platforms = data["rows"], data["platforms"]
        if lacking := data["without_plan"]:
            more = f" and {len(lacking) - _MOST_NAMES} more" if len(lacking) > _MOST_NAMES else ""
            names = printable(", ".join(lacking[:_MOST_NAMES]))
            note(f"warning: no plan is stored for {len(lacking)} of the workload's graphs: {names}{more}")
        graphs = len({row["key"] for row in rows})
        replayed = sum(platforms[row["platform"]]["replay"] for row in rows)
        if as_json:
            counts = {"graphs": graphs, "results": len(rows), "platforms": len(platforms), "replayed": replayed}
            return emit({"report": str(path), **counts, "without_plan": lacking})
        say(f"Wrote {path}: {counted(graphs, 'graph')} on {counted(len(platforms), 'platform')}")
        if replayed:
            say(f"REPLAY: {replayed} of {counted(len(rows), 'result')} came from a recording, not from a GPU")


def _cache_and_page(place: Path | None, cache: str | None, output: Path | None) -> tuple[str | None, Path]:
    """What to read and what to write. The bare argument may be either."""
    if place and _holds_plans(place):
        if cache is not None and Path(cache) != place:
            raise ArgumentError(f"name the cache once, not as both {place} and {cache}; name the page with -o")
        cache, place = str(place), None
    if place and output and place != output:
        raise ArgumentError(f"name the output once, not as both {place} and {output}")
    page = place or output or Path("report.html")
    if _holds_plans(page):
        raise ArgumentError(f"{page} names a bundle or a folder, and the output is a page, such as report.html")
    return cache, page


def _holds_plans(path: Path) -> bool:
    """Whether it is a folder or a bundle, or is named like a bundle."""
    return path.suffix.lower() == ".zip" or os.path.isdir(path) or (os.path.isfile(path) and zipfile.is_zipfile(path))
