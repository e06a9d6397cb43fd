"""Group norms by kernels of our own, since cuDNN has only the instance norm."""

from ...hardware import Gpu
from ...ops import Graph
from ...ops.norm.graph import GroupNorm
from ...program import Program
from ...search.options import Options, Restrictions
from ...search.source import Candidate, Context, Source
from .kernels import NAME, program
from .tiling import tilings


def first_guess(graph: GroupNorm, gpu: Gpu) -> Program:
    return program(graph, tilings(graph, gpu)[0])


class Norms(Source):
    name, version = NAME, 2

    def applies(self, graph: object, options: Options) -> bool:
        return isinstance(graph, GroupNorm)

    def first_guess(self, graph: Graph, gpu: Gpu, restrictions: Restrictions) -> Program | None:
        return first_guess(graph, gpu) if isinstance(graph, GroupNorm) else None

    def candidates(self, context: Context) -> list[Candidate]:
        graph = context.graph
        assert isinstance(graph, GroupNorm)
        found = tilings(graph, context.bench.gpu())
        return [Candidate(program(graph, tiling), 1.5 * 0.95**place) for place, tiling in enumerate(found)]


SOURCE = Norms()
