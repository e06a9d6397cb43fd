"""One rule per file. Each has `forms(graph)`, which yields the forms that are worth timing for that graph."""

import importlib
import pkgutil

from ...ops import Graph
from ..form import Form, most_promising


def all_forms(graph: Graph) -> list[Form]:
    """The likeliest first."""
    found: dict[object, Form] = {}
    for module in sorted(module.name for module in pkgutil.iter_modules(__path__)):
        for form in importlib.import_module(f"{__name__}.{module}").forms(graph):
            if form.inner != graph:
                found.setdefault((form.inner, form.before, form.after), form)
    return most_promising(found.values(), len(found))
