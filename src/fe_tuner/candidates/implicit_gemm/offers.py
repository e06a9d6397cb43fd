"""Brings a graph to a kernel that runs only forward convolutions, and turns the kernel's estimates into promises."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from ...ops import BUILDERS, Graph
from ...ops.conv.graph import Convolution
from ...ops.matmul.graph import Matmul
from ...ops.product import Product
from ...program import Program
from ...search.source import Candidate
from ..forms.form import Form
from ..forms.fusion import fused
from ..forms.rules import all_forms
from .tiling import cudnn_estimate_us

MOST_CANDIDATES = 12
PIECE_BYTES = 16  # channels and filters come in whole pieces
# No layer with a smaller estimated gain has been seen to come near cuDNN.
HOPELESS, HOPELESS_FOR_WARPGROUPS = 0.44, 0.58
_MOST_FORMS = 3
_PROMISE_IF_LEVEL, _MOST_PROMISE, _EACH_PLACE = 1.2, 1.4, 0.91


class Offer(NamedTuple):
    """One tiling of one kernel, for a forward convolution."""

    estimated_us: float
    program: Callable[[tuple[str, ...]], Program]  # takes the buffers behind the convolution's tensors
    hopeless: float = HOPELESS


def may_have_kernels(graph: object, dtypes: Sequence[str] = ("float16", "bfloat16")) -> TypeGuard[Product]:
    if isinstance(graph, Convolution):
        suits = graph.op != "conv_wgrad" and not graph.is_depthwise
    else:
        suits = isinstance(graph, Matmul) and graph.layout == "nt" and len(graph.b) == 2
    return suits and isinstance(graph, Product) and graph.dtype in dtypes


def as_convolution(graph: Graph) -> Convolution | None:
    """The graph as the kernel sees it, if it can run it on the same memory."""
    if isinstance(graph, Matmul):
        rows, columns, depth = graph.product_sizes
        graph = BUILDERS["conv"]((1, depth, rows), (columns, depth, 1), **graph.shared_arguments | {"layout": "nhwc"})
    if not isinstance(graph, Convolution) or graph.op != "conv" or graph.layout != "nhwc":
        return None
    fits, piece = max(tensor.span for tensor in graph.tensors) < 2**31, PIECE_BYTES // graph.result.itemsize
    return graph if fits and graph.channels % piece == graph.filters % piece == 0 else None


def _forms(graph: Product) -> Iterator[Form]:
    """The graph itself if the kernel can run it, and the cheapest forms whose inner graph it can."""
    if as_convolution(graph):
        yield Form((), graph, graph.tensor_names, (), ())
        return
    forms = [form for form in all_forms(graph.bare or graph) if as_convolution(form.inner)]
    for form in forms[:_MOST_FORMS]:
        yield fused(graph, form, any_epilogue=True) if graph.bare else form


def _interleaved(kernels: Sequence[Sequence[Offer]]) -> list[Offer]:
    """The cheapest first. Each place further down one kernel's list counts against it, since estimates err."""
    placed = [each for offers in kernels for each in enumerate(offers)]
    placed.sort(key=lambda each: each[1].estimated_us * (1 + each[0] / 20))
    return [offer for _, offer in placed]


def ranked(
    graph: Product, offers: Callable[[Convolution], Sequence[Sequence[Offer]]], constant_weights: bool, most: int
) -> list[Candidate]:
    """The most promising first. The promise follows the estimated gain over cuDNN on the same inner graph.

    `offers` gives a list for each kernel, with its cheapest tiling first.
    """
    promised = []
    for number, form in enumerate(_forms(graph)):
        inner, around = as_convolution(form.inner), form.program(constant_weights)
        assert inner
        found = _interleaved(offers(inner))[:most]
        if found and (gain := cudnn_estimate_us(inner) / found[0].estimated_us) > found[0].hopeless:
            best = min(_MOST_PROMISE, _PROMISE_IF_LEVEL * gain**0.5) * _EACH_PLACE**number
            each_place = _EACH_PLACE ** (2 if form.choices else 1)  # the forms share the places
            promised += [(best * each_place**place, around, offer) for place, offer in enumerate(found)]
    promised.sort(key=lambda each: -each[0])
    return [
        Candidate(around.with_kernels(offer.program(around.cudnn_step.operands)), promise)
        for promise, around, offer in promised[:most]
    ]
