"""A 3-D convolution whose filter, or whose image and response, have depth 1, as a 2-D one."""

from collections.abc import Iterator

from ....ops import Graph
from ....ops.conv.graph import Convolution
from ....program import Choice
from ..form import Form
from ..reindexing import forms_of, unchanged
from ..remap import index


def forms(graph: Graph) -> Iterator[Form]:
    if not isinstance(graph, Convolution) or len(graph.stride) != 3:
        return
    reindexing = unchanged(graph, Choice.of("flatten_depth", "as a 2-D convolution"))._replace(batch=("n", "p0"))
    depth, *others = reindexing.dimensions
    before = depth.padding[0]
    if graph.filter_shape[2] == 1:
        image, tap = index("p0", step=depth.stride, offset=-before), index()
    elif graph.image_shape[2] == graph.response_shape[2] == 1 and before % depth.dilation == 0:
        image, tap = index(), index(offset=before // depth.dilation)  # the other taps meet only padding
    else:
        return
    reindexing = reindexing.with_dimension(0, depth, image, tap, index("p0"))._replace(dimensions=others)
    yield from forms_of(graph, reindexing)
