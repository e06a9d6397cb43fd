"""The cache commands. None needs a GPU."""

import contextlib
import datetime
import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import arguments
from ..batch.replay import is_unrecorded
from ..cache import Store, open_store
from ..cache.bundle import Bundle, SavedModel
from ..cache.entry import Entry
from ..cache.maintenance import Selection, existing, export_bundle, faults_of, import_stores, require_cache
from ..cache.store import Folder
from ..errors import ArgumentError, SetupError
from ..gpu.system import loader
from ..hardware import Software
from ..ops import describe
from ..workload.expand import Item
from ..workload.reader import read_workloads
from .output import SOME_FAILED, AsJson, Cache, counted, emit, note, printable, reporting, say, table

app = typer.Typer(no_args_is_help=True, help="Look after stored plans.", rich_markup_mode=None)


def _installed_software() -> Software | None:
    with contextlib.suppress(SetupError):
        return loader.software()
    return None


def _folder(store: Store) -> Folder:
    if not isinstance(store, Folder):
        raise ArgumentError(f"{store.location} is a bundle, which is read-only; give a folder as --cache")
    return store


def _summary(entry: Entry, installed: Software | None) -> dict[str, Any]:
    gpu, software, kind = entry.platform
    current = "unknown" if installed is None else "current" if software == installed else "stale"
    return {
        "name": entry.name or describe(entry.problem),
        "key": entry.key,
        "op": entry.problem["op"],
        "status": "replay" if kind == "replay" else current,
        "gpu": gpu.model,
        "software": software._asdict(),
        "plan": str(entry.result.program),
        "time_us": entry.result.time_us,
        "default_time_us": entry.result.default_time_us,
        "baseline": entry.result.baseline,
        "created": datetime.datetime.fromtimestamp(entry.created, datetime.UTC).isoformat(timespec="seconds"),
    }


@app.command("list")
def list_entries(cache: Cache = None, as_json: AsJson = False) -> None:
    """List the stored plans."""
    with reporting(as_json):
        store = open_store(cache)
        installed = functools.cache(_installed_software)  # slow, and an empty cache does without it
        # Only one graph's plans are in memory at a time.
        summaries = (_summary(entry, installed()) for _, entry in store.sound_files(latest=True))
        rows = sorted(summaries, key=lambda row: (row["name"], row["created"]))
        if as_json:
            return emit(rows)
        if rows:
            table(
                ["graph", "key", "GPU", "cuDNN", ">time (us)", "status"],
                (
                    [r["name"], r["key"][:12], r["gpu"], r["software"]["cudnn"], f"{r['time_us']:.1f}", r["status"]]
                    for r in rows
                ),
            )
        say(f"{counted(len(rows), 'entry', 'entries')} in {store.location}")
        if isinstance(store, Bundle) and store.model:
            _show_model(store.model)


def _show_model(model: SavedModel) -> None:
    say("")
    options = ", ".join(f"{name}={value!r}" for name, value in model.options.items())
    calls = (["code for", call] for call in model.calls or ["nothing, so it is compiled when it is loaded"])
    table(["saved model", model.name], [*model.made_for.items(), ["options", options or "none"], *calls])


@app.command()
def show(
    graph: Annotated[str, typer.Argument(help="A graph's name, or the start of its key.")],
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Show the searches stored for one graph, with every candidate."""
    with reporting(as_json):
        store = existing(open_store(cache))
        stored = {(name, e.key) for _, e in store.sound_files() for name in (e.name, *e.other_names)}
        keys = {key for name, key in stored if name == graph}
        keys = keys or {key for _, key in stored if len(graph) >= 4 and key.startswith(graph.lower())}
        found = (entry for key in keys for _, entry in store.sound_files(key, latest=True))
        entries = sorted(found, key=lambda entry: entry.created)
        if not entries:
            hint = arguments.suggestion(graph, {name for name, _ in stored})
            raise ArgumentError(f"no entry in {store.location} has the name or key {graph!r}{hint}")
        installed = _installed_software()
        if as_json:
            return emit([entry.to_json() | _summary(entry, installed) for entry in entries])
        for entry in entries:
            _show_entry(entry, _summary(entry, installed))


def _show_entry(entry: Entry, summary: dict[str, Any]) -> None:
    result = entry.result
    table(
        ["key", entry.key],
        [
            ["graph", summary["name"]],
            ["what", describe(entry.problem)],
            ["tuned", f"{summary['created']} on {entry.platform.gpu} with {entry.platform.software}"],
            ["status", summary["status"]],
            ["under", ", ".join(f"{name}={value}" for name, value in entry.restrictions._asdict().items())],
            ["plan", result.program],
            ["time", f"{result.time_us:.1f} us; {result.baseline}'s first guess {result.default_time_us:.1f} us"],
            ["check", result.built.check],
            *(["caveat", caveat] for caveat in result.caveats),
        ],
    )
    say("")
    table(
        [">time (us)", ">workspace", ">error", "outcome", "candidate"],
        (
            [
                trial.time_us and f"{trial.time_us:.1f}",
                trial.workspace_bytes,
                None if trial.error is None else f"{trial.error:.1e}",
                "skipped" if is_unrecorded(trial) else trial.outcome,
                trial.candidate + (f": {trial.reason}" if trial.reason else ""),
            ]
            for trial in result.trials
        ),
    )
    say("")


@app.command()
def export(
    bundle: Annotated[Path, typer.Argument(help="The file to write.")],
    gpu: Annotated[list[str] | None, typer.Option(help="Only this GPU model; may be repeated.")] = None,
    workload: Annotated[list[Path] | None, typer.Option(help="Only this file's graphs; may be repeated.")] = None,
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Write the stored plans to one file, which can be preloaded as it is."""
    with reporting(as_json):
        items = read_workloads(workload or [])
        keys = {item.graph.key for item in items} if workload else None
        count, left_out = export_bundle(require_cache(open_store(cache)), bundle, gpu or (), keys)
        lacking = _without_a_plan(items, open_store(bundle)) if items else {}
        for name, reason in lacking.items():
            note(f"warning: {printable(name)} has no plan {reason}")
        if as_json:
            return emit({"bundle": str(bundle), "entries": count, "left_out": left_out, "without_plan": list(lacking)})
        say(f"Wrote {counted(count, 'entry', 'entries')} to {bundle}")
        if left_out:
            say(f"Left out {counted(left_out, 'other tuned graph')}. Recorded misses need a --workload of their own")


def _without_a_plan(items: Sequence[Item], bundle: Store) -> dict[str, str]:
    """The items that would miss on one of the bundle's GPUs, whatever its software."""
    needs = defaultdict(list)
    for _, entry in bundle.sound_files():
        needs[entry.key, entry.platform.gpu.model].append(entry.result.built.needs)
    models, lacking = sorted({model for _, model in needs}), {}
    for item in items:
        forbids = item.options.applied_to(item.graph).restrictions.forbids
        if missed := [model for model in models if all(map(forbids, needs[item.graph.key, model]))]:
            restricted = any(needs[item.graph.key, model] for model in missed)
            lacking[item.name] = f"for {' or '.join(missed)}" + (" that its restrictions allow" if restricted else "")
    return lacking


@app.command("import")
def import_bundles(
    sources: Annotated[list[str], typer.Argument(metavar="BUNDLE...", help="Bundles, or other cache folders.")],
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Merge bundles into the cache. Plans hold native code: import only what you trust."""
    with reporting(as_json):
        target = _folder(open_store(cache))
        added, present = import_stores([require_cache(open_store(source)) for source in sources], target)
        if as_json:
            return emit({"added": added, "already_present": present})
        say(f"Added {counted(added, 'entry', 'entries')} to {target.location}; {present} there already")


@app.command()
def prune(
    stale: Annotated[bool, typer.Option("--stale", help="Entries for other software than is installed.")] = False,
    older_than: Annotated[str | None, typer.Option(help="Entries older than this, such as 30d.")] = None,
    gpu: Annotated[str | None, typer.Option(help="Entries for this GPU model.")] = None,
    replayed: Annotated[bool, typer.Option("--replayed", help="Entries that a replay made.")] = False,
    damaged: Annotated[bool, typer.Option("--damaged", help="Damaged files, beside what else is chosen.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Every entry, damaged ones too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Remove the entries that meet all of the given conditions."""
    with reporting(as_json):
        age_s = None if older_than is None else arguments.age("--older-than", older_than)
        selection = Selection(loader.software() if stale else None, age_s, gpu, replayed, damaged)
        if everything == (selection != Selection()):
            raise ArgumentError(
                "say what to remove: --stale, --older-than, --gpu, --replayed, --damaged, or --all alone"
            )
        store = _folder(existing(open_store(cache)))
        removed = []
        for file in store.files():
            if selection.selects(file) or (everything and Selection(damaged=True).selects(file)):
                name = file.entry.name or describe(file.entry.problem) if file.entry else "(damaged)"
                removed.append({"name": name, "path": file.path})
                if not dry_run:
                    store.remove(file.path)
        if not dry_run:
            store.remove_empty_folders()
        if as_json:
            return emit({"dry_run": dry_run, "removed": removed})
        if removed:
            table(["graph", "file"], (row.values() for row in removed))
        say(f"{'Would remove' if dry_run else 'Removed'} {counted(len(removed), 'entry', 'entries')}")


@app.command()
def verify(cache: Cache = None, as_json: AsJson = False) -> None:
    """Read every entry and check its checksum. Exits 1 if any cannot be used."""
    with reporting(as_json):
        sound, faults = faults_of(require_cache(open_store(cache)))
        if as_json:
            emit({"sound": sound, "faults": [{"path": path, "fault": fault} for path, fault in faults.items()]})
        else:
            for path, fault in faults.items():
                say(f"{path} {fault}")
            say(f"{sound} of {counted(sound + len(faults), 'entry', 'entries')} sound")
        if faults:
            raise typer.Exit(SOME_FAILED)
