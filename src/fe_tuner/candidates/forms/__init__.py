"""Equivalent forms: other graphs that give the same result, each on the first plans that cuDNN lists for it."""

from collections.abc import Iterator

from ...ops import Graph
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from .rules import all_forms


class Forms(Source):
    name, version = "forms", 1

    def applies(self, graph: object, options: Options) -> bool:
        return isinstance(graph, Graph) and options.forms and options.search == "deep"

    def candidates(self, context: Context) -> Iterator[Candidate]:
        for place, form in enumerate(all_forms(context.graph)):
            program = form.program(context.options.constant_weights)
            for rank in range(2 if context.must_compile(program) else 3):
                yield Candidate(program, 0.9 / (1 + place / 20 + rank / 10), rank)


SOURCE = Forms()
