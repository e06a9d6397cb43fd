"""Tensor-core kernels of our own, for layers that memory or latency bounds, small groups, and any epilogue."""

from ...hardware import Gpu
from ...ops import Graph
from ...ops.conv.graph import Convolution
from ...ops.framed.graph import Framed
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from . import gathering, patches
from .offers import MOST_CANDIDATES, Offer, may_have_kernels, ranked, ranked_in_place


def _offers(graph: Convolution, gpu: Gpu) -> list[Offer]:
    return [*gathering.offers(graph, gpu), *patches.offers(graph, gpu)] if float(gpu.capability) >= 8 else []


def candidates(graph: Graph, gpu: Gpu, constant_weights: bool = False, most: int = MOST_CANDIDATES) -> list[Candidate]:
    """The most promising first."""
    return ranked(graph, lambda inner: _offers(inner, gpu), constant_weights, most) if may_have_kernels(graph) else []


class ImplicitGemm(Source):
    name, version = "implicit GEMM", 2

    def applies(self, graph: object, options: Options) -> bool:
        return may_have_kernels(graph) and options.forms and (options.tf32 or graph.dtype != "float32")

    def candidates(self, context: Context) -> list[Candidate]:
        return candidates(context.graph, context.bench.gpu(), context.options.constant_weights)

    def candidates_in_place(self, context: Context, graph: Framed) -> list[Candidate]:
        gpu = context.bench.gpu()
        offers = [*gathering.offers_in_place(graph, gpu), *patches.offers_in_place(graph, gpu)]
        return ranked_in_place(graph, offers, _offers(graph.inner, gpu)) if offers else []


SOURCE = ImplicitGemm()
