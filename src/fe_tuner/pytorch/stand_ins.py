"""The functions that take the place of PyTorch's while calls are intercepted, and where they must be put."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .calls import FUNCTIONS, Function
from .interception import current, places


def _stand_in(function: Function) -> Callable[..., torch.Tensor]:
    name, original = function.name, function.original

    def stand_in(*args: Any, **kwargs: Any) -> torch.Tensor:
        if is_dynamo_compiling():  # a part of the model is compiled on its own
            from . import compiled

            return compiled.call(None, name, *args, **kwargs)
        handler = current.handler
        if handler is None:
            return original(*args, **kwargs)
        return handler(function, args, kwargs)

    return functools.update_wrapper(stand_in, original, assigned=("__name__", "__doc__"))


_STAND_INS = [(function, _stand_in(function)) for function in FUNCTIONS.values()]
_BY_ID = {id(either): pair for pair in _STAND_INS for either in (pair[0].original, pair[1])}


def find_names(model: torch.nn.Module) -> None:
    """Note where the model's code may look the functions up: it may have imported them under names of its own."""
    files = {kind.__module__ for module in model.modules() for kind in type(module).__mro__} | {"torch.nn.functional"}
    for file in map(sys.modules.__getitem__, sorted(files & sys.modules.keys())):
        found = [(file, alias, *_BY_ID[id(value)]) for alias, value in list(vars(file).items()) if id(value) in _BY_ID]
        places.extend([place for place in found if place not in places])


def replace_in_dynamo(router: str) -> list[tuple[ModuleType, str, Any]]:
    """Put stand-ins in place by assignments that dynamo can trace. Returns the assignments that undo them."""
    from . import compiled

    before = [(file, alias, getattr(file, alias)) for file, alias, _, _ in places]
    for file, alias, function, _ in places:
        if getattr(file, alias) is function.original:
            setattr(file, alias, functools.partial(compiled.call, router, function.name))
    return before
