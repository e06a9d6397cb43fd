"""The recipes that won at other sizes of the same layer."""

from collections.abc import Iterator

from ..search.source import Candidate, Context, Source

_PROMISE = 10.0  # ahead of any estimate, since it is measured


class Neighbours(Source):
    name, version, borrows, passes_on = "neighbours", 1, True, True

    def candidates(self, context: Context) -> Iterator[Candidate]:
        for place, recipe in enumerate(context.neighbours):
            if not (program := context.rebuild(recipe)):
                continue
            promise = _PROMISE - place / 10
            # Only an unlisted recipe moves a search into a worker, so a listed one must not turn into such a setting.
            if recipe.listed and not context.is_listed(program):
                yield Candidate(program, promise, rank=0)
            else:
                yield Candidate(program, promise)


SOURCE = Neighbours()
