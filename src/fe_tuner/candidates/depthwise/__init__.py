"""Depthwise convolutions by kernels of our own, since no graph lets cuDNN put them on the tensor cores."""

from collections.abc import Iterator

from ...ops import Graph
from ...ops.conv.graph import Convolution
from ...program import Program
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from .form import channels_last, has_kernels
from .kernels import program
from .tiling import tilings


def direct_programs(graph: Graph, constant_weights: bool = False) -> Iterator[Program]:
    """A program for each tiling. For `nchw`, the kernel runs between copies to channels last and back."""
    if not (form := channels_last(graph)):
        return
    assert isinstance(form.inner, Convolution)
    yield from (program(form, tiling, constant_weights) for tiling in tilings(form.inner, constant_weights))


class Depthwise(Source):
    name, version = "depthwise", 2

    def applies(self, graph: object, options: Options) -> bool:
        return has_kernels(graph) and options.forms

    def candidates(self, context: Context) -> list[Candidate]:
        programs = direct_programs(context.graph, context.options.constant_weights)
        return [Candidate(each, 2 / (1 + place / 5)) for place, each in enumerate(programs)]


SOURCE = Depthwise()
