"""Norms and their gradients by kernels of our own, since cuDNN has only a few of them."""

from ...hardware import Gpu
from ...ops import Graph
from ...ops.layer_norm.graph import Rows
from ...ops.norm.graph import Norm
from ...ops.norm.groups import Grouped
from ...ops.norm_backward.graph import NormBackward
from ...program import Program
from ...search.options import Options, Restrictions
from ...search.source import Candidate, Context, Source
from . import backward, rows
from .kernels import NAME, program
from .tiling import tilings


def programs(graph: Graph, gpu: Gpu, most: int | None = None) -> list[Program]:
    """The most promising first."""
    if isinstance(graph, Rows):
        return [rows.program(graph, tiling) for tiling in rows.tilings(graph, gpu)[:most]]
    if isinstance(graph, NormBackward):
        return [backward.program(graph, tiling) for tiling in backward.tilings(graph, gpu)[:most]]
    return [program(graph, tiling) for tiling in tilings(graph, gpu)[:most]] if isinstance(graph, Norm) else []


def first_guess(graph: Graph, gpu: Gpu) -> Program | None:
    return next(iter(programs(graph, gpu, 1)), None)


class Norms(Source):
    name, version = NAME, 2

    def applies(self, graph: object, options: Options) -> bool:
        return isinstance(graph, Grouped | Rows)

    def first_guess(self, graph: Graph, gpu: Gpu, restrictions: Restrictions) -> Program | None:
        return first_guess(graph, gpu)

    def candidates(self, context: Context) -> list[Candidate]:
        found = programs(context.graph, context.bench.gpu())
        return [Candidate(each, 1.5 * 0.95**place) for place, each in enumerate(found)]


SOURCE = Norms()
