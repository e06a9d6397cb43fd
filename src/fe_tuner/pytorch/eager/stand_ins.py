"""The functions that take the place of PyTorch's while calls are intercepted, and where they must be put."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..aten import FUNCTIONS, Function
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


def find_names() -> None:
    """Find every module-level name that refers to one of the functions, and add it to `places`."""
    for name, file in list(sys.modules.items()):
        is_pytorchs = name.partition(".")[0] == "torch" and name != "torch.nn.functional"  # dynamo knows those names
        if type(file) is not ModuleType or is_pytorchs or _BY_ID.keys().isdisjoint(map(id, list(vars(file).values()))):
            continue
        found = [(file, alias, *_BY_ID[id(value)]) for alias, value in list(vars(file).items()) if id(value) in _BY_ID]
        places.extend([place for place in found if place not in places])


def makes_a_call(function: Any) -> bool:
    """Whether the function's own code refers to a convolution or to attention."""
    names = function.__code__.co_names if isinstance(function, FunctionType) else ()
    return any(name in FUNCTIONS or id(function.__globals__.get(name)) in _BY_ID for name in names)


def replace_in_dynamo(router: str) -> list[tuple[ModuleType, str, Any]]:
    """Put stand-ins in place by assignments that dynamo can trace. Returns the assignments that undo them."""
    from . import compiled

    before = [(file, alias, getattr(file, alias)) for file, alias, _, _ in places]
    for file, alias, function, _ in places:
        if getattr(file, alias) is function.original:
            setattr(file, alias, functools.partial(compiled.call, router, function.name))
    return before
