"""For few output channels: a matrix product gives every tap's share at every pixel, and a small kernel adds them."""

import math
from collections.abc import Iterator

from ....ops import Graph
from ....ops.conv.graph import Convolution
from ....program import Choice
from ..form import Form
from ..reindexing import Dimension, forms_of, unchanged
from ..remap import Index, index

_FEW_FILTERS, _MOST_CHANNELS = 16, 256


def forms(graph: Graph) -> Iterator[Form]:
    if not isinstance(graph, Convolution) or graph.groups > 1 or graph.filters > min(_FEW_FILTERS, graph.channels // 2):
        return
    if not 1 < math.prod(graph.filter_shape[2:]) <= _MOST_CHANNELS // graph.filters:
        return
    reindexing = unchanged(graph, Choice.of("sum_taps", "a matrix product for each tap"))
    dimensions = []
    for d, old in enumerate(reindexing.dimensions):
        position = Index(old.position.digits, old.stride, -old.padding[0], ((f"r{d}", old.dilation),))
        dimensions.append(Dimension(old.pixel, index(), position, old.pixels))
    taps = [f"r{d}" for d in range(len(dimensions))]
    # In a gradient, pixels that a tap never meets are multiplied by zero.
    reindexing = reindexing._replace(dimensions=dimensions, filters=(*taps, "k"), spreads_nonfinite=graph.op != "conv")
    reindexing = reindexing._replace(pads_response=True)
    yield from forms_of(graph, reindexing._replace(layout=graph.layout))
