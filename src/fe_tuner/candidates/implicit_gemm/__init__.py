"""Tensor-core kernels of our own, for layers that memory or latency bounds, small groups, and any epilogue."""

from ...hardware import Gpu
from ...ops import Graph
from ...ops.conv.graph import Convolution
from ...ops.framed.graph import Framed
from ...ops.summed.graph import Summed
from ...ops.wrapped import Wrapped
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from . import gathering, patches
from .layer import Layer, layers
from .offers import MOST_CANDIDATES, MOST_IN_PLACE, Offer, may_have_kernels, ranked, ranked_in_place


def _offers(graph: Convolution, gpu: Gpu, summed: Summed | None = None) -> list[Offer]:
    """Those with sums merge no groups, since the sums could not be mended."""
    own = [Layer(graph.with_epilogue(summed.epilogue), 1, summed)] if summed else layers(graph)
    kernels = (gathering, patches) if float(gpu.capability) >= 8 else ()
    return [offer for kernel in kernels for layer in own for offer in kernel.offers(layer, gpu)]


def candidates(graph: Graph, gpu: Gpu, constant_weights: bool = False, most: int = MOST_CANDIDATES) -> list[Candidate]:
    """The most promising first."""
    return ranked(graph, lambda inner: _offers(inner, gpu), constant_weights, most) if may_have_kernels(graph) else []


def candidates_with_sums(
    graph: Summed, gpu: Gpu, constant_weights: bool = False, most: int = MOST_IN_PLACE
) -> list[Candidate]:
    """Those whose product makes the sums, the most promising first."""
    return ranked(graph.inner, lambda inner: _offers(inner, gpu, graph), constant_weights, most, graph)


class ImplicitGemm(Source):
    name, version = "implicit GEMM", 2

    def applies(self, graph: object, options: Options) -> bool:
        return may_have_kernels(graph) and options.forms and (options.tf32 or graph.dtype != "float32")

    def candidates(self, context: Context) -> list[Candidate]:
        return candidates(context.graph, context.bench.gpu(), context.options.constant_weights)

    def candidates_in_place(self, context: Context, graph: Wrapped) -> list[Candidate]:
        gpu = context.bench.gpu()
        if isinstance(graph, Summed):
            return candidates_with_sums(graph, gpu, context.options.constant_weights)
        assert isinstance(graph, Framed)
        offers = [*gathering.offers_in_place(graph, gpu), *patches.offers_in_place(graph, gpu)]
        return ranked_in_place(graph, offers, _offers(graph.inner, gpu)) if offers else []


SOURCE = ImplicitGemm()
