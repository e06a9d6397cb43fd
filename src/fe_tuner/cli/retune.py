"""The retune command."""

from collections.abc import Sequence
from typing import Any

from ..batch.machines import gpu_machines
from ..batch.stale import stale_work
from ..batch.work import Row
from ..cache import open_store
from ..cache.entry import Entry
from ..ops import describe
from .batch import Devices, exit_on_failures, figures_of, run_locally
from .output import AsJson, Cache, counted, emit, note, reporting, say, table

_SAME_SPEED = 1.03


def retune(devices: Devices = "0", cache: Cache = None, as_json: AsJson = False) -> None:
    """Tune again what an upgrade of cuDNN or fe_tuner has outdated. The old entries are kept."""
    with reporting(as_json):
        store, machines = open_store(cache), gpu_machines(devices)
        pairs: list[tuple[Entry, Row]] = []
        for platform in dict.fromkeys(machine.platform for machine in machines):
            work = stale_work(store, platform)
            for old in (old for old, item in work if item is None):
                note(f"warning: {describe(old.problem)} is stale; run fe_tuner.tune on that pygraph again")
            alike = [machine for machine in machines if machine.platform == platform]
            rows = run_locally([item for _, item in work if item], alike, store)
            pairs += zip((old for old, item in work if item), rows)
        changes = [change(old, row) for old, row in pairs]
        if as_json:
            emit(changes)
        else:
            show_changes(changes)
        exit_on_failures([row for _, row in pairs])


def change(old: Entry, row: Row) -> dict[str, Any]:
    before = {**figures_of(old), "software": str(old.platform.software)}
    result = {"name": row.item.name, "key": old.key, "before": before, "error": row.failure}
    if row.entry is None:
        return result | {"after": None, "speed": "failed", "error_changed": False}
    after = {**figures_of(row.entry), "software": str(row.entry.platform.software)}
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
    count = counted(len(changes), "stale plan")
    say(f"{count} tuned again: {summary}" if changes else "Nothing is stale for this GPU.")
