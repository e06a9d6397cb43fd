"""The page's rows, as plain data. Serialized plans and kernel sources are never part of it."""

import base64
import json
import os
import re
import shlex
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ..cache import Store, choose, open_store
from ..cache.bundle import Bundle
from ..cache.entry import Entry
from ..errors import ArgumentError
from ..hardware import Platform
from ..ops import describe
from ..ops.tensor import SPELLINGS
from ..search.options import Restrictions
from ..workload.expand import WORDS, Item
from .details import details
from .peaks import published_limit
from .reasons import readable
from .shapes import shapes_and_settings, split_epilogue


def collect(store: Store, workload: Sequence[Item] | None = None) -> dict[str, Any]:
    """One row for each graph, platform, set of restrictions and state of the L2 cache.

    A workload selects its graphs, and gives the names that the cache lacks, where a graph was tuned under another.
    Those of its graphs that have no row are listed by name.
    """
    if not os.path.exists(store.location):
        raise ArgumentError(f"there is no cache or bundle at {store.location}. {_next_step(store)}")
    items = defaultdict(list)
    for item in workload or ():
        items[item.graph.key].append(item)
    keys = store.problem_keys() if workload is None else list(items)
    # Entries hold megabytes of native code, so only one graph's are in memory at a time.
    found = [pair for key in keys for pair in _rows(store.entries(key), items[key])]
    if not found:
        which = "" if workload is None else " for the workload's graphs"
        raise ArgumentError(f"there is no plan in {store.location}{which}. {_next_step(store)}")
    platforms = sorted({platform for platform, _ in found}, key=_platform_order)
    planned = {row["key"] for _, row in found}
    model = store.model if isinstance(store, Bundle) else None
    if model and model.step:
        _add_shares([row for _, row in found], model.step)
    return {
        "model": model and {"name": model.name, "call": next(iter(model.calls), None)},
        "cache": store.location.name,  # not the whole path, since pages get passed round
        "platforms": [_platform(platform) for platform in platforms],
        "rows": [row | {"platform": platforms.index(platform)} for platform, row in found],
        "spellings": {**SPELLINGS, **WORDS["layout"]},
        "without_plan": [item.name for item in workload or () if item.graph.key not in planned],
    }


def _add_shares(rows: list[dict[str, Any]], step: dict[str, int]) -> None:
    """Give each row its calls in a saved model's step, and its share of the time that all plans take there."""
    total_us = sum(step.get(key, 0) * time for key, time in {row["key"]: row["time_us"] for row in rows}.items())
    for row in rows:
        row["calls"] = step.get(row["key"], 0)
        row["share"] = row["calls"] * row["time_us"] / total_us if row["calls"] else None


def _next_step(store: Store) -> str:
    if store.location.is_file() or store.location.suffix == ".zip":
        return "Write a bundle with `fe-tuner cache export FILE`, or name another with --cache"
    flag = "" if store.location == open_store(None).location else f" --cache {shlex.quote(str(store.location))}"
    return (
        f"Run `fe-tuner tune FILE{flag}` on a workload first, or `fe-tuner tune --replay{flag}` to try it with no GPU. "
        "If the plans are elsewhere, name the place with --cache"
    )


def _rows(entries: list[Entry], items: list[Item]) -> Iterator[tuple[Platform, dict[str, Any]]]:
    """The rows of one graph, each with its platform."""
    rivals = defaultdict(list)
    for entry in entries:
        rivals[entry.platform, entry.restrictions, entry.result.effort.cold_l2].append(entry)
    stored_names = sorted({name for entry in entries for name in (entry.name, *entry.other_names)})
    for searches in rivals.values():
        if best := choose.best(searches):
            names = [name for name in dict.fromkeys([*(item.name for item in items), best.name, *stored_names]) if name]
            # The cache numbers an epilogue's operands, and a workload has their names.
            problem = best.problem | ({"arguments": items[0].graph.arguments} if items else {})
            yield best.platform, _row(best, problem, names, searches)


def _platform_order(platform: Platform) -> tuple[object, ...]:
    version = [int(number) for number in re.findall(r"\d+", platform.software.cudnn)]
    return platform.kind, platform.gpu, version, platform.software


def _platform(platform: Platform) -> dict[str, Any]:
    gpu, software, kind = platform
    return {"gpu": gpu.model, "cudnn": software.cudnn, "label": f"{gpu}, {software}", "replay": kind == "replay"}


def _row(entry: Entry, problem: dict[str, Any], names: list[str], searches: list[Entry]) -> dict[str, Any]:
    result, limit = entry.result, published_limit(entry)
    bare, epilogue, operands = split_epilogue(problem)
    shapes, settings = shapes_and_settings(bare)
    return {
        "names": names,
        "key": entry.key,
        "op": entry.problem["op"],
        "what": describe(bare),
        "shapes": shapes,
        "settings": settings,
        "epilogue": epilogue,
        "operands": operands,
        "restrictions": _restrictions(entry.restrictions),
        "time_us": round(result.time_us, 3),
        "default_time_us": round(result.default_time_us, 3),
        "baseline": result.baseline,
        "limit_us": limit.time_us,
        "limit_basis": limit.basis,
        **_deep_search(searches),
        "form": result.program.form,
        "tried": result.effort.tried,
        "rejected": result.effort.rejected,
        "cold_l2": result.effort.cold_l2,
        "caveats": [readable(caveat) for caveat in result.caveats],
        "details": _packed(details(entry)),
    }


def _deep_search(searches: list[Entry]) -> dict[str, Any]:
    """How far any of the searches went. The fastest plan may well come from a lighter one."""
    deep = [entry.result.effort for entry in searches if entry.result.effort.search == "deep"]
    if not deep:
        return {"deep": "not possible" if searches[0].problem["op"] == "pygraph" else "not run"}
    if any(effort.settled for effort in deep):
        return {"deep": "finished"}
    return {"deep": "unfinished", "deep_budget_s": max(effort.budget or 0 for effort in deep)}


def _restrictions(restrictions: Restrictions) -> str:
    defaults = Restrictions()._asdict()
    return ", ".join(f"{name}={value}" for name, value in restrictions._asdict().items() if value != defaults[name])


def _packed(value: Any) -> str:
    """Compress trials, which are most of the page. The page unpacks a graph's when it is opened."""
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()
