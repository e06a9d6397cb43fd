"""What the search asks of a source of candidates, and what it shows to one."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from ..hardware import Gpu
from ..ops import Graph
from ..ops.wrapped import Wrapped
from ..program import CudnnStep, Program, Recipe, framed
from .bench import DeepBench
from .history import History
from .options import Options, Restrictions

EACH_PASS_SAVED = 1.3  # the gain in promise where a product does the work of a kernel round it. Not measured


class Candidate(NamedTuple):
    program: Program
    promise: float  # its expected speed, where cuDNN's first guess has 1
    rank: int | None = None  # if set, the program takes the engine at this place on cuDNN's list for its inner graph


class Context:
    """One search so far. cuDNN's lists and the sources' candidates are fetched when first needed."""

    def __init__(
        self,
        graph: Any,
        options: Options,
        history: History,
        sources: Sequence["Source"] = (),
        neighbours: Sequence[Recipe] = (),
    ) -> None:
        self._whole: Graph = graph
        self.graph: Graph = _as_sources_see_it(graph)  # a user's pygraph reaches only the sources that apply to it
        self.options, self.history, self.bench = options, history, cast(DeepBench, history.bench)
        self.sources = {source.name: source for source in sources if source.applies(self.graph, options)}
        self.neighbours = neighbours  # the recipes that won at the layer's nearest other sizes
        self.listed = list(dict.fromkeys(self.bench.candidates()))
        self._plans: dict[Graph | None, list[CudnnStep]] = {
            None: [program.cudnn_step for program in self.listed if program.uses_cudnn and not program.cudnn_step.graph]
        }
        self._offers: dict[str, list[Candidate]] = {}

    def offered_by(self, name: str) -> list[Candidate]:
        """A source's candidates for the whole graph, marked as its own unless it borrows them. Empty if it has none."""
        if name not in self._offers and (source := self.sources.get(name)):
            offers = list(source.candidates(self))
            if not source.passes_on:
                offers = [each._replace(program=framed(self._whole, each.program)) for each in offers]
            if isinstance(self._whole, Wrapped) and (in_place := list(source.candidates_in_place(self, self._whole))):
                offers = [each._replace(promise=each.promise / EACH_PASS_SAVED) for each in offers] + in_place
            if not source.borrows:
                offers = [each._replace(program=each.program._replace(source=name)) for each in offers]
            self._offers[name] = offers
        return self._offers.get(name, [])

    def rebuild(self, recipe: Recipe) -> Program | None:
        """The recipe's program for this graph, in the nearest variant that its source offers."""
        programs = (candidate.program for candidate in self.offered_by(recipe.source))
        nearest = min(programs, key=lambda program: recipe.distance(program.variant), default=None)
        return recipe.applied_to(nearest) if nearest and recipe.distance(nearest.variant) < math.inf else None

    def listed_plans(self, inner: Graph | None) -> list[CudnnStep]:
        """cuDNN's list for a program's inner graph, or with None for the graph itself."""
        if inner and inner not in self._plans:
            self._plans[inner] = self.bench.listed(inner)
        return self._plans[inner]

    def is_listed(self, program: Program) -> bool:
        """Whether cuDNN lists the program's engine and knobs, or it has none."""
        if not program.uses_cudnn:
            return True
        return program.cudnn_step[:2] in [plan[:2] for plan in self.listed_plans(program.cudnn_step.graph)]

    def programs(self, candidates: Iterable[Candidate]) -> Iterator[Program]:
        """The candidates' programs, each with its engine. A rank past the end of cuDNN's list is left out."""
        for program, _, rank in candidates:
            if rank is None:
                yield program
            elif rank < len(plans := self.listed_plans(program.cudnn_step.graph)):
                yield program.with_plan(plans[rank])

    def compile_ahead(self, candidates: Iterable[Candidate]) -> None:
        """Start to compile their kernels, side by side."""
        programs = dict.fromkeys(candidate.program for candidate in candidates)
        if kernels := [kernel for program in programs for kernel in program.kernels_to_compile(self._whole)]:
            self.bench.compile_ahead(list(dict.fromkeys(kernels)))

    def must_compile(self, program: Program) -> bool:
        return program.uses_cudnn and (program.cudnn_step.graph or self._whole).compiles_every_plan


class Source:
    """Where candidates come from. docs/development.md says how to add one.

    It is shown plain graphs. What it makes for one is given the kernels for any prologue, slices or sums.
    """

    name: str
    version: int  # raised when it offers something new, so that stored searches are repeated
    mended: ClassVar[Mapping[str, int]] = {}  # kernels that were wrong, and the version that put each right
    borrows = False  # whether its programs are made by other sources
    passes_on = False  # whether its candidates come from the Context, and so are for the whole graph already
    compiles = False  # whether its refinements are slow to build, and so are built in other processes

    def applies(self, graph: object, options: Options) -> bool:
        """Whether such a search asks this source. It must be quick, since it also decides on cache hits."""
        return isinstance(graph, Graph)

    def first_guess(self, graph: Graph, gpu: Gpu, restrictions: Restrictions) -> Program | None:
        """A program that goes before cuDNN's list. A graph that cuDNN lacks needs one."""
        return None

    def last_resort(self, graph: Graph, gpu: Gpu, restrictions: Restrictions) -> Program | None:
        """A program that takes the place of cuDNN's list, if cuDNN refuses the graph."""
        return None

    def candidates(self, context: Context) -> Iterable[Candidate]:
        """What is worth timing before any time is known."""
        return ()

    def candidates_in_place(self, context: Context, graph: Wrapped) -> Iterable[Candidate]:
        """More for a graph with a prologue, slices or sums, which do that work themselves."""
        return ()

    def refinements(self, context: Context) -> Iterator[Sequence[Program]]:
        """For a deep search: batches that follow from the times so far. Each is timed before the next is asked for."""
        return iter(())


def _as_sources_see_it(graph: Any) -> Any:
    return graph.plain if isinstance(graph, Graph) else graph


def versions(sources: Iterable[Source], graph: object, options: Options) -> dict[str, int]:
    """The version of each source that such a search asks."""
    return {source.name: source.version for source in sources if source.applies(_as_sources_see_it(graph), options)}
