"""Small groups merged into larger ones with a block-diagonal filter, so that they fill the tensor cores."""

from collections.abc import Iterator

from ....ops import Graph
from ....ops.conv.graph import Convolution
from ....program import Choice
from ..form import Form
from ..reindexing import forms_of, unchanged
from ..remap import index

_FEWEST_CHANNELS, _MOST_CHANNELS = 16, 128


def forms(graph: Graph) -> Iterator[Form]:
    if not isinstance(graph, Convolution) or graph.channels == 1:  # depthwise kernels are faster as they are
        return
    size = max(graph.channels, graph.filters)
    counts = [n for n in range(2, _MOST_CHANNELS // size + 1) if graph.groups % n == 0]
    for count in [n for n in counts if n * size >= _FEWEST_CHANNELS][:4] or counts[-1:]:
        reindexing = unchanged(graph, Choice.of("merge_groups", "{count} groups merged", count=count))
        reindexing = reindexing.with_axes(g=graph.groups // count, mc=count, mk=count)
        reindexing = reindexing._replace(
            image=[index("n"), index("g", "mc", "c"), *reindexing.image[2:]],
            # In range only on the diagonal, where mc equals mk.
            filter=[index("g", "mk", "k"), index("mc", "c", mk=-graph.channels), *reindexing.filter[2:]],
            response=[index("n"), index("g", "mk", "k"), *reindexing.response[2:]],
            channels=("mc", "c"),
            filters=("mk", "k"),
            spreads_nonfinite=True,
        )
        yield from forms_of(graph, reindexing)
