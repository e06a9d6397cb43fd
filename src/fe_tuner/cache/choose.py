"""Which of a problem's entries answers a request, and why none does."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..candidates import all_sources
from ..errors import ArgumentError
from ..hardware import Platform
from ..ops import BUILDERS, Computation, Graph
from ..program import CudnnStep
from ..search.options import Options, Restrictions
from ..search.source import versions
from .entry import Entry
from .store import Store


class Miss(NamedTuple):
    reason: str
    stale: bool = False  # an entry would serve, but for its software or a withdrawn kernel or engine


def best(entries: Iterable[Entry]) -> Entry | None:
    """The entry to serve: the fastest of those that were timed alike, and among those the better search's."""
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.result.effort.timer, entry.result.effort.cold_l2].append(entry)
    return max((max(group, key=_by_time) for group in alike.values()), key=_by_search, default=None)


def _by_time(entry: Entry) -> tuple[object, ...]:
    return -entry.result.time_us, entry.created, len(entry.comparisons)


def _by_search(entry: Entry) -> tuple[object, ...]:
    effort = entry.result.effort
    search = effort.search == "deep", effort.timer, entry.restrictions.looseness, effort.thoroughness
    return not entry.result.withdrawn, search, entry.created


def most_thorough(entries: Iterable[Entry]) -> Entry | None:
    return max(entries, key=_by_search, default=None)


def withdrawn_kernel(entry: Entry) -> str | None:
    """The name of a kernel in the entry's plan that has since been found wrong."""
    recipe = entry.result.recipe
    for kernel in entry.result.program.kernels:
        if any(s.name == recipe.source and s.mended.get(kernel.name, 0) > recipe.version for s in all_sources()):
            return kernel.name
    return None


def withdrawal(entry: Entry, graph: object) -> str | None:
    """Why the entry's plan must no longer run: a kernel or an engine in it has been found wrong."""
    if entry.result.withdrawn:
        return f"the stored plan is withdrawn: {entry.result.withdrawn}"
    if kernel := withdrawn_kernel(entry):
        return f"the stored plan's kernel {kernel} was found wrong and is withdrawn"
    gpu, software, _ = entry.platform
    for step in entry.result.program.steps:
        if isinstance(step, CudnnStep) and isinstance(inner := step.graph or graph, Graph):
            faults = inner.faulty_engines(gpu.capability, software.cudnn)
            if step.engine in faults:
                return f"the stored plan's engine {step.engine} is withdrawn: {faults[step.engine]}"
    return None


def is_up_to_date(entry: Entry, graph: object, options: Options) -> bool:
    """Whether the entry's search had every source that such a search has today, in today's version."""
    searched, wanted = entry.result.sources, versions(all_sources(), graph, options)
    return all(searched.get(name, 0) >= version for name, version in wanted.items())


def covering(entries: Iterable[Entry], graph: object, platform: Platform, options: Options) -> Entry | None:
    """The entry to serve, if a stored search makes a new one needless."""
    same = [entry for entry in entries if entry.platform == platform and entry.restrictions == options.restrictions]
    same = [entry for entry in same if entry.result.effort.cold_l2 == options.cold_l2 and not withdrawal(entry, graph)]
    if not options.force and any(e.result.effort.covers(options) and is_up_to_date(e, graph, options) for e in same):
        return best(same)
    return None


def look_up(store: Store, graph: Computation, platform: Platform, restrictions: Restrictions) -> Entry | Miss:
    entries = store.entries(graph.key)
    if not entries:
        return Miss(_nearest_problem(store, graph))
    hit = best(entry for entry in entries if not any(_differences(entry, graph, platform, restrictions)))
    if hit:
        return hit
    nearest = min((_differences(entry, graph, platform, restrictions) for entry in entries), key=_distance)
    return Miss("; ".join(filter(None, nearest)), stale=not any(nearest[:-1]))


def _differences(
    entry: Entry, graph: Computation, platform: Platform, restrictions: Restrictions
) -> tuple[str, str, str, str]:
    """What keeps the entry from serving, the gravest first. The last makes it stale."""
    (gpu, software, kind), running = entry.platform, platform.software
    forbidden, stale = restrictions.forbids(entry.result.built.needs), ""
    if software != running:
        stale = f"stored for {software.apart_from(running)}, running {running.apart_from(software)}"
    elif reason := withdrawal(entry, graph):
        stale = f"{reason}; run fe-tuner retune"
    return (
        "stored by a replay, which is never served" if kind != platform.kind else "",
        f"stored for {gpu}, running on {platform.gpu}" if gpu != platform.gpu else "",
        f"the stored plan uses {' and '.join(forbidden)}, which the request forbids" if forbidden else "",
        stale,
    )


def _distance(differences: tuple[str, ...]) -> tuple[bool, ...]:
    return tuple(map(bool, differences))


def _nearest_problem(store: Store, graph: Computation) -> str:
    if isinstance(graph, Graph):
        for argument, sibling in _siblings(graph):
            if store.paths(sibling.key):
                return f"stored for {argument} {getattr(sibling, argument)}, asked for {getattr(graph, argument)}"
    return f"no entry for this graph in {store.location}"


def _siblings(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """The same graph in another dtype or layout. Searching the whole cache would make a miss slow."""
    others = {"dtype": ("float16", "bfloat16", "float32"), "layout": ("nchw", "nhwc", "bhsd", "bshd", "nn", "nt")}
    build = BUILDERS[graph.op]
    for argument in filter(inspect.signature(build).parameters.__contains__, others):
        for value in others[argument]:
            with contextlib.suppress(ArgumentError):
                if (sibling := build(**graph.arguments | {argument: value})) != graph:
                    yield argument, sibling
