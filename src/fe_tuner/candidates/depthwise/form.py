"""Which graphs the depthwise kernels run, and the copies that they need."""

from typing import TypeGuard

from ...ops import Graph
from ...ops.conv.graph import Convolution
from ...ops.tensor import is_fp8
from ..forms.form import Form
from ..forms.fusion import fused
from ..forms.rules import repack


def has_kernels(graph: object) -> TypeGuard[Convolution]:
    return isinstance(graph, Convolution) and graph.is_depthwise and graph.filters == 1 and not is_fp8(graph.dtype)


def channels_last(graph: Graph) -> Form | None:
    """The form whose inner graph a kernel can run. For `nchw`, it has copies to channels last and back."""
    if not has_kernels(graph):
        return None
    if graph.layout == "nhwc":
        return Form((), graph, graph.tensor_names, (), ())
    repacked = next(repack.forms(graph.bare or graph), None)
    return fused(graph, repacked) if repacked and graph.bare else repacked
