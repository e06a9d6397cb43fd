"""Depthwise convolutions by kernels of our own, since no graph lets cuDNN put them on the tensor cores."""

from collections.abc import Iterator
from typing import TypeGuard

from ...ops import Graph
from ...ops.conv.graph import Convolution
from ...ops.tensor import is_fp8
from ...program import Program
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from ..forms.form import Form
from ..forms.fusion import fused
from ..forms.rules import repack
from .kernels import variants


def _has_kernels(graph: object) -> TypeGuard[Convolution]:
    return isinstance(graph, Convolution) and graph.is_depthwise and graph.filters == 1 and not is_fp8(graph.dtype)


def direct_programs(graph: Graph, constant_weights: bool = False) -> Iterator[Program]:
    """A program for each tiling. For `nchw`, the kernel runs between copies to channels last and back."""
    if not _has_kernels(graph):
        return
    form = Form((), graph, tuple(tensor.name for tensor in graph.inputs + graph.outputs), (), ())
    if graph.layout != "nhwc":
        if not (repacked := next(repack.forms(graph.bare or graph), None)):
            return
        form = fused(graph, repacked) if graph.bare else repacked
    assert isinstance(form.inner, Convolution)
    around = form.program(constant_weights)
    yield from map(around.with_kernels, variants(form.inner, form.operands))


class Depthwise(Source):
    name, version = "depthwise", 1

    def applies(self, graph: object, options: Options) -> bool:
        return _has_kernels(graph) and options.forms

    def candidates(self, context: Context) -> list[Candidate]:
        programs = direct_programs(context.graph, context.options.constant_weights)
        return [Candidate(program, 2 / (1 + place / 5)) for place, program in enumerate(programs)]


SOURCE = Depthwise()
