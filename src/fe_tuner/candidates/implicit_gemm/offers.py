"""Brings a graph to a kernel that runs only forward convolutions, and turns the kernel's estimates into promises."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from ...ops import BUILDERS, Graph
from ...ops.conv.graph import Convolution
from ...ops.framed.graph import Framed
from ...ops.matmul.graph import Matmul
from ...ops.product import Product
from ...ops.summed.graph import Summed
from ...ops.tensor import is_fp8
from ...program import Program
from ...search.source import Candidate
from ..forms.form import Form
from ..forms.fusion import fused
from ..forms.rules import all_forms
from .estimate import copies_us, cudnn_estimate_us, frame_us, sums_us
from .layer import PIECE_BYTES

MOST_CANDIDATES = 12
# No layer with a smaller estimated gain has been seen to beat cuDNN. Through a form, cuDNN's estimate errs more.
_HOPELESS, _HOPELESS_IN_A_FORM = 0.9, 0.7
_MOST_FORMS, MOST_IN_PLACE = 3, 6
_EACH_ALIKE = 0.05  # what each earlier offer of the same kind adds to an estimate, since those err together
_PROMISE_IF_LEVEL, _MOST_PROMISE, _EACH_PLACE = 1.2, 1.4, 0.91


class Offer(NamedTuple):
    """One tiling of one kernel, for a forward convolution."""

    estimated_us: float
    program: Callable[[tuple[str, ...]], Program]  # takes the buffers behind the convolution's tensors
    kind: tuple[object, ...]  # the same for tilings that are much alike


def may_have_kernels(graph: object) -> TypeGuard[Product]:
    if isinstance(graph, Convolution):
        suits = graph.op != "conv_wgrad" and not graph.is_depthwise
    else:
        suits = isinstance(graph, Matmul) and graph.layout == "nt" and len(graph.b) == 2
    return suits and isinstance(graph, Product) and not is_fp8(graph.dtype)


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


def _in_order(offers: Sequence[Offer], most: int) -> list[Offer]:
    """The cheapest first, but with other kinds among them."""
    placed, alike = [], Counter[tuple[object, ...]]()
    for offer in sorted(offers, key=lambda each: each.estimated_us):
        placed.append((offer.estimated_us * (1 + _EACH_ALIKE * alike[offer.kind]), offer))
        alike[offer.kind] += 1
    return [offer for _, offer in sorted(placed, key=lambda each: each[0])[:most]]


def _promises(gain: float, each_place: float, hopeless: float = _HOPELESS) -> Iterator[float]:
    """For one offer after another, given the first's estimated gain over cuDNN. There are none if it is hopeless."""
    for place in itertools.count() if gain > hopeless else ():
        yield min(_MOST_PROMISE, _PROMISE_IF_LEVEL * gain**0.5) * each_place**place


def ranked(
    graph: Product,
    offers: Callable[[Convolution], Sequence[Offer]],
    constant_weights: bool,
    most: int,
    summed: Summed | None = None,
) -> list[Candidate]:
    """The most promising first. The promise follows the estimated gain over cuDNN on the same inner graph.

    If the offers make the sums of `summed`, cuDNN needs a pass for those.
    """
    ways, promised, saved_us = [], [], sums_us(summed) if summed else 0
    for form in _forms(graph):
        inner, around = as_convolution(form.inner), form.program(constant_weights)
        assert inner
        if summed and (form.after or form.spreads_nonfinite or inner.result.shape[1] != summed.channels):
            continue  # its kernel does not see the result as it will be stored
        if found := _in_order(offers(inner), most):
            ways.append((found[0].estimated_us + copies_us(around), inner, around, found))
    for number, (_, inner, around, found) in enumerate(sorted(ways, key=lambda way: way[0])):
        each_place = _EACH_PLACE ** (2 if around.choices else 1)  # the forms share the places
        hopeless = _HOPELESS_IN_A_FORM if around.choices else _HOPELESS
        promises = _promises((cudnn_estimate_us(inner) + saved_us) / found[0].estimated_us, each_place, hopeless)
        promised += [(promise * _EACH_PLACE**number, around, offer) for offer, promise in zip(found, promises)]
    promised.sort(key=lambda each: -each[0])
    return [
        Candidate(around.with_kernels(offer.program(around.cudnn_step.operands)), promise)
        for promise, around, offer in promised[:most]
    ]


def ranked_in_place(graph: Framed, offers: Sequence[Offer], for_the_plain: Sequence[Offer]) -> list[Candidate]:
    """The promise follows the gain over the plain graph's best, between the kernels that do the frame's work."""
    found = _in_order(offers, MOST_IN_PLACE)
    rival_us = frame_us(graph) + min(cudnn_estimate_us(graph.inner), *(each.estimated_us for each in for_the_plain))
    promises = _promises(rival_us / found[0].estimated_us, _EACH_PLACE)
    return [Candidate(offer.program(graph.inner.tensor_names), promise) for offer, promise in zip(found, promises)]
