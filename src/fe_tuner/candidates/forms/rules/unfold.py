"""Each window of pixels copied into the channels, which leaves a matrix product.

That is cheap when the windows do not overlap (1x1 and patch convolutions, strided or not) or the image has few
channels. One window can serve several neighbouring positions, and unfolding the width alone copies less.
"""

import math
from collections.abc import Iterator

from ....ops import Graph
from ....ops.conv.graph import Convolution
from ....program import Choice
from ..form import Form, most_promising
from ..reindexing import Dimension, Reindexing, forms_of, unchanged
from ..remap import Index, index

_FEW_CHANNELS = 16
_MOST_CHANNELS = 1024


def forms(graph: Graph) -> list[Form]:
    if not isinstance(graph, Convolution) or graph.groups > 1:
        return []
    rank, taps = len(graph.stride), graph.filter_shape[2:]
    apart = all(size <= stride for size, stride in zip(taps, graph.stride))
    few = graph.channels <= _FEW_CHANNELS and graph.channels < graph.filters
    result = []
    if apart or (few and graph.channels * math.prod(taps) <= _MOST_CHANNELS):
        result += most_promising(_variants(graph, range(rank), few and not apart), 3)
        if graph.layout == "nchw":  # then the response is not copied
            result += forms_of(graph, _unfolded(graph, range(rank), 1)._replace(layout="nchw"))
    if few and not apart and math.prod(taps[:-1]) > 1:
        result += most_promising(_variants(graph, range(rank - 1, rank), True), 3)
    return result


def _variants(graph: Convolution, numbers: range, fold: bool) -> Iterator[Form]:
    yield from forms_of(graph, _unfolded(graph, numbers, 1))
    if fold and graph.dilation[-1] == 1:
        positions = graph.response_shape[-1]
        for factor in range(2, min(32, positions, _MOST_CHANNELS // graph.filters) + 1):
            if positions % factor == 0 or factor.bit_count() == 1:
                yield from forms_of(graph, _unfolded(graph, numbers, factor))


def _unfolded(graph: Convolution, numbers: range, factor: int) -> Reindexing:
    kind, words = ("unfold", "as a matrix product") if numbers.start == 0 else ("unfold_width", "width unfolded")
    in_windows = Choice.of(f"{kind}_windows", words + " with {factor} positions to a window", factor=factor)
    reindexing = unchanged(graph, in_windows if factor > 1 else Choice.of(kind, words))
    for number in numbers:
        reindexing = _unfold_one(reindexing, number, factor if number == numbers[-1] else 1)
    return reindexing._replace(spreads_nonfinite=factor > 1, pads_response=graph.response_shape[-1] % factor > 0)


def _unfold_one(reindexing: Reindexing, number: int, factor: int) -> Reindexing:
    old, axes = reindexing.dimensions[number], reindexing.axes
    r, p, j = (f"{letter}{number}" for letter in "rpj")
    window, step, positions = old.stride * (factor - 1) + axes[r], old.stride * factor, -(-axes[p] // factor)
    if window == step and old.dilation == 1:
        image = index(p, r, offset=-old.padding[0])
    else:
        image = Index((p,), step, -old.padding[0], ((r, old.dilation),))
    inner, filter = Dimension(index(p), index(), index(p), positions), index(r, **{j: -old.stride})
    result = reindexing.with_axes(**{r: window, p: positions, j: factor})
    result = result.with_dimension(number, inner, image, filter, response=index(p, j))
    return result.with_channels(r, j)
