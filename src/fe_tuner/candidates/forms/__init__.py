"""Equivalent forms: other graphs that give the same result, each on the first plans that cuDNN lists for it."""

from collections import Counter
from collections.abc import Iterator

from ...ops import Graph
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from .form import estimated_cost
from .rules import all_forms

# A form's promise. The factors were fitted to the times of every candidate of 173 layers on an H100.
_CHEAPEST, _COST_EXPONENT, _EACH_OF_ITS_KIND, _EACH_RANK = 1.1, 0.25, 0.9, 0.8
_NOT_OF_THE_KIND = ("channels_last", "pad_channels")


class Forms(Source):
    name, version = "forms", 1

    def applies(self, graph: object, options: Options) -> bool:
        return isinstance(graph, Graph) and options.forms

    def candidates(self, context: Context) -> Iterator[Candidate]:
        forms, kinds = all_forms(context.graph), Counter[tuple[str, ...]]()
        for form in forms:
            kind = tuple(choice.kind for choice in form.choices if choice.kind not in _NOT_OF_THE_KIND)
            promise = _CHEAPEST * (estimated_cost(forms[0]) / estimated_cost(form)) ** _COST_EXPONENT
            promise *= _EACH_OF_ITS_KIND ** kinds[kind]
            kinds[kind] += 1
            program, ranks = form.program(context.options.constant_weights), 3
            if context.must_compile(program):  # each plan takes about a second
                ranks = 2 if context.options.search == "deep" else 1
            for rank in range(ranks):
                yield Candidate(program, promise * _EACH_RANK**rank, rank)


SOURCE = Forms()
