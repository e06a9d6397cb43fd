"""The same convolution with channels last and padded to the tensor cores' width, by copies of our own.

cuDNN makes such copies too, with one launch for each tensor. A data gradient at stride 1 also comes as a forward
convolution, which has faster kernels.
"""

from collections.abc import Iterator

from ....ops import Graph
from ....ops.conv.graph import Convolution
from ..form import Form
from ..reindexing import forms_of, unchanged


def forms(graph: Graph) -> Iterator[Form]:
    if isinstance(graph, Convolution):
        reindexing = unchanged(graph)
        yield from (form for form in forms_of(graph, reindexing) if form.choices)
        if graph.channels < 4:  # cuDNN has kernels for a first layer of four channels
            yield from (form for form in forms_of(graph, reindexing, width=4) if form.choices)
