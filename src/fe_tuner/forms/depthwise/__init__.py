"""Depthwise convolutions by kernels of our own, since no graph lets cuDNN put them on the tensor cores."""

from collections.abc import Iterator

from ...ops import Graph
from ...ops.conv.graph import Convolution
from ...ops.tensor import is_fp8
from ..form import Form
from ..fusion import fused
from ..program import CudnnStep, Program
from ..rules import repack
from .kernels import variants


def direct_programs(graph: Graph, constant_weights: bool = False) -> Iterator[Program]:
    """None has a step of cuDNN's. For `nchw`, they come between copies to channels last and back."""
    if not isinstance(graph, Convolution) or not graph.is_depthwise or graph.filters > 1 or is_fp8(graph.dtype):
        return
    form = Form("", graph, tuple(tensor.name for tensor in graph.inputs + graph.outputs), (), ())
    if graph.layout != "nhwc":
        if not (repacked := next(repack.forms(graph.bare or graph), None)):
            return
        form = fused(graph, repacked) if graph.bare else repacked
    assert isinstance(form.inner, Convolution)
    around = form.program(constant_weights)
    for own in variants(form.inner, form.operands):
        steps = (part for step in around.steps for part in (own.steps if isinstance(step, CudnnStep) else [step]))
        words = ", ".join(filter(None, (around.form, own.form)))
        yield Program(tuple(steps), around.temporaries + own.temporaries, words, own.spreads_nonfinite)
