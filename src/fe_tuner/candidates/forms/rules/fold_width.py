"""Neighbouring pixels of a row as one pixel with more channels, for layers with too few to fill the tensor cores.

With channels last and a width that divides evenly, only the filter is rebuilt. A patch embedding needs no copy at
all, and a strided data gradient in one dimension becomes its sub-pixel convolution.
"""

from collections.abc import Iterator

from ....ops import Graph
from ....ops.conv.graph import Convolution
from ..form import Form, most_promising
from ..reindexing import folded, folding, forms_of, unchanged

_ENOUGH_CHANNELS, _MOST_CHANNELS = 128, 1024


def forms(graph: Graph) -> list[Form]:
    if not isinstance(graph, Convolution) or graph.groups > 1 or graph.dilation[-1] > 1:
        return []
    return most_promising(_variants(graph), 5)


def _variants(graph: Convolution) -> Iterator[Form]:
    stride, last = graph.stride[-1], len(graph.stride) - 1
    for factor in (1, 2, 4, 8, 16, 32):
        channels, filters = factor * stride * graph.channels, factor * graph.filters
        if factor > graph.response_shape[-1] or (factor > 1 and max(channels, filters) > _MOST_CHANNELS):
            return
        if factor * stride > 1 and (factor > 1 or graph.filter_shape[-1] > 1):
            copied = graph.layout == "nchw" or graph.image_shape[-1] % (factor * stride) > 0
            start = unchanged(graph, folding(factor * stride))
            yield from forms_of(graph, folded(start, last, factor, copied))
        if min(channels, filters) >= _ENOUGH_CHANNELS:
            return
