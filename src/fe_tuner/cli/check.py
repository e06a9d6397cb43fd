"""The check and doctor commands, which need no GPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ..cache import Store, open_store
from ..cache.choose import Miss, look_up
from ..errors import ArgumentError
from ..gpu.doctor import examine
from ..gpu.system import loader
from ..hardware import Platform
from ..search.options import Restrictions
from ..workload.expand import Item
from ..workload.reader import read_workloads
from .output import NO_GPU, SOME_FAILED, AsJson, Cache, counted, emit, reporting, say, table
from .tune import ConstantWeights, Deterministic, Forms, MaxWorkspace, Tf32


def check(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Workload files.")],
    gpu: Annotated[str | None, typer.Option(help="Fail unless every graph is stored for this GPU model.")] = None,
    max_workspace: MaxWorkspace = None,
    deterministic: Deterministic = None,
    tf32: Tf32 = None,
    forms: Forms = None,
    constant_weights: ConstantWeights = None,
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Validate and expand workload files. With --gpu, also look each graph up for the installed software."""
    with reporting(as_json):
        if cache is not None and gpu is None:
            raise ArgumentError("--cache needs --gpu MODEL, such as --gpu H100, to say whose plans to look for")
        restrictions = (max_workspace, deterministic, tf32, forms, constant_weights)
        items = read_workloads(files, dict(zip(Restrictions._fields, restrictions, strict=True)))
        rows = [_describe(item) for item in items]
        if gpu is not None:
            for row, reason in zip(rows, _missing(items, open_store(cache), gpu)):
                row |= {"stored": reason is None, "reason": reason}
        missing = [row for row in rows if row.get("reason")]
        if as_json:
            emit(rows)
        elif gpu is None:
            table(["graph", "key", "what"], ([item.name, item.graph.key[:12], item.graph] for item in items))
            say(f"\n{counted(len(items), 'graph')}, {len({item.graph.anonymous for item in items})} distinct")
        else:
            if missing:
                table(["graph", "why it would miss"], ([row["name"], row["reason"]] for row in missing))
            say(f"{len(rows) - len(missing)} of {counted(len(rows), 'graph')} stored for {gpu}, {loader.software()}")
        if missing:
            raise typer.Exit(SOME_FAILED)


def _describe(item: Item) -> dict[str, Any]:
    graph = item.graph
    return {"name": item.name, "op": graph.op, "key": graph.key, **graph.arguments, **item.options._asdict()}


def _missing(items: Sequence[Item], store: Store, model: str) -> list[str | None]:
    """For each item, why a service on that GPU would miss."""
    stored = {entry.platform.gpu for _, entry in store.sound_files() if entry.platform.kind == "plan"}
    named = {gpu for gpu in stored if gpu.model.lower() == model.lower()} or {g for g in stored if g.is_called(model)}
    if len({gpu.model for gpu in named}) > 1:
        raise ArgumentError(
            f"--gpu {model!r} fits {' and '.join(sorted(gpu.model for gpu in named))}; give one in full"
        )
    if not named:
        held = ", ".join(sorted({gpu.model for gpu in stored})) or "no plans"
        return [f"nothing is stored for {model}; {store.location} has {held}"] * len(items)
    platforms = [Platform(gpu, loader.software()) for gpu in sorted(named)]

    def reason(item: Item) -> str | None:
        restrictions = item.options.applied_to(item.graph).restrictions
        outcomes = (look_up(store, item.graph, platform, restrictions) for platform in platforms)
        return next((outcome.reason for outcome in outcomes if isinstance(outcome, Miss)), None)

    return [reason(item) for item in items]


def doctor(as_json: AsJson = False) -> None:
    """Say which libraries and GPU are in use, what is wrong, and how to mend it."""
    with reporting(as_json):
        findings = examine()
        healthy = all(finding.ok for finding in findings)
        if as_json:
            emit({"ok": healthy, "findings": [finding._asdict() for finding in findings]})
        else:
            for topic, ok, detail in sorted(findings, key=lambda finding: not finding.ok):
                say(f"{'ok   ' if ok else 'FAULT'} {topic}: {detail}")
        if not healthy:
            raise typer.Exit(NO_GPU)
