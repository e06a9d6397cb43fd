"""The implicit GEMM's candidates in Triton and Gluon. No search asks for them until they have been timed."""

from ...hardware import Gpu
from ...ops import Graph
from ...search.source import Candidate
from . import gathering, patches
from .offers import MOST_CANDIDATES, may_have_kernels, ranked

DTYPES = ("float16", "bfloat16", "float32")  # the last in TF32


def candidates(graph: Graph, gpu: Gpu, constant_weights: bool = False, most: int = MOST_CANDIDATES) -> list[Candidate]:
    """The most promising first."""
    if not may_have_kernels(graph, DTYPES) or float(gpu.capability) < 8:
        return []
    return ranked(
        graph, lambda inner: (gathering.offers(inner, gpu), patches.offers(inner, gpu)), constant_weights, most
    )
