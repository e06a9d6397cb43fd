"""A strided convolution as one of stride 1, with each block of pixels moved into the channels.

This gives a stem more channels, and turns a strided data gradient or a transposed convolution into its sub-pixel
convolutions, all in one graph.
"""

import math
from collections.abc import Iterator

from ....ops import Graph
from ....ops.conv.graph import Convolution
from ....program import Choice
from ..form import Form, most_promising
from ..reindexing import folded, folding, forms_of, unchanged

_ENOUGH_CHANNELS = 64


def forms(graph: Graph) -> list[Form]:
    if not isinstance(graph, Convolution) or max(graph.stride) == 1 or max(graph.dilation) > 1:
        return []
    if max(graph.filter_shape[2:]) == 1:
        return []
    if graph.op in ("conv", "conv_wgrad") and graph.channels >= _ENOUGH_CHANNELS:
        return []
    return most_promising(_variants(graph), 4)


def _variants(graph: Convolution) -> Iterator[Form]:
    last = len(graph.stride) - 1
    for factor in (1, 2, 4, 8):
        reindexing = unchanged(graph, Choice.of("space_to_depth", "space to depth"), *[folding(factor)] * (factor > 1))
        for number, stride in enumerate(graph.stride):
            if stride > 1 or number == last:
                reindexing = folded(reindexing, number, factor if number == last else 1, pad_in_copy=True)
        yield from forms_of(graph, reindexing)
        if graph.groups > 1 or math.prod(graph.stride) * factor * graph.channels >= _ENOUGH_CHANNELS:
            return
