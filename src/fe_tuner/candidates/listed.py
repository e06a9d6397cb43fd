"""The plans on cuDNN's own list."""

from ..ops import Graph
from ..search.options import Options
from ..search.source import EACH_PASS_SAVED, Candidate, Context, Source

_SLOW_TO_TRY = 0.85  # a plan that takes a second to compile yields to the other sources


class Listed(Source):
    name, version, passes_on = "listed", 2, True

    def applies(self, graph: object, options: Options) -> bool:
        return True

    def candidates(self, context: Context) -> list[Candidate]:
        found = []
        for rank, program in enumerate(context.listed):
            if program.source == self.name:  # a first guess may be our own
                is_slow_to_try = (
                    context.options.forms and isinstance(context.graph, Graph) and context.must_compile(program)
                )
                gain = EACH_PASS_SAVED ** max(0, len(context.listed[0].frame) - len(program.frame))
                found.append(Candidate(program, gain * (_SLOW_TO_TRY if is_slow_to_try else 1) / (1 + rank / 10)))
        return found


SOURCE = Listed()
