"""Where candidates come from. Each module here is one source, which it holds as `SOURCE`."""

import functools
import importlib
import pkgutil

from ..search.source import Source


@functools.cache
def all_sources() -> tuple[Source, ...]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return tuple(importlib.import_module(f"{__name__}.{name}").SOURCE for name in names)
