"""Hands a model's calls of PyTorch's functions to a handler, in one thread, for as long as its forward runs.

The functions are replaced by name, because a TorchFunctionMode would slow every other operator down.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from .calls import FUNCTIONS, Function

Handler = Callable[[Function, Any, Any], torch.Tensor]


class _Thread(threading.local):
    handler: Handler | None = None


current = _Thread()
_lock = threading.Lock()
_users = 0
_places: dict[tuple[str, str], tuple[dict[str, Any], str, Any, Any]] = {}  # globals, a name, its two values


def _stand_in(function: Function) -> Callable[..., torch.Tensor]:
    name, original = function.name, function.original

    def stand_in(*args: Any, **kwargs: Any) -> torch.Tensor:
        handler: Any = current.handler
        if handler is None:
            return original(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():  # a part of the model is compiled on its own
            from . import compiled

            return compiled.call(handler.number, name, *args, **kwargs)
        return handler(function, args, kwargs)

    return functools.update_wrapper(stand_in, original, assigned=("__name__", "__doc__"))


_STAND_INS = {id(function.original): _stand_in(function) for function in FUNCTIONS.values()}


def find_names(model: torch.nn.Module) -> None:
    """Notes where the model's code may look the functions up: it may have imported them under names of its own."""
    files = {kind.__module__ for module in model.modules() for kind in type(module).__mro__} | {"torch.nn.functional"}
    with _lock:
        for file in files & sys.modules.keys():
            names = vars(sys.modules[file])
            for name, value in list(names.items()):
                if id(value) in _STAND_INS:
                    _places[file, name] = (names, name, value, _STAND_INS[id(value)])


def intercepted(handler: Handler, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global _users
    before, current.handler = current.handler, handler
    with _lock:
        _users += 1
        for names, name, original, stand_in in _places.values():
            if names.get(name) is original:  # what others have put there stays
                names[name] = stand_in
    try:
        return forward(*args, **kwargs)
    finally:
        current.handler = before
        with _lock:
            _users -= 1
            for names, name, original, stand_in in () if _users else _places.values():
                if names.get(name) is stand_in:
                    names[name] = original
