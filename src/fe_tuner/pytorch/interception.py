"""Hands a model's calls of PyTorch's functions to a handler, in one thread, for as long as its forward runs.

The functions are replaced by name, because a TorchFunctionMode would slow every other operator down.
"""

import functools
import sys
import threading
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .calls import FUNCTIONS, Function

Handler = Callable[[Function, Any, Any], torch.Tensor]


class _Thread(threading.local):
    handler: Handler | None = None


current = _Thread()
_lock = threading.Lock()
_users = 0
_places: list[tuple[ModuleType, str, str]] = []  # where, under which name, and which function
_replaced: list[tuple[ModuleType, str, str]] = []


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


_ORIGINALS = {name: function.original for name, function in FUNCTIONS.items()}
_STAND_INS = {name: _stand_in(function) for name, function in FUNCTIONS.items()}
_NAMES = {id(function): name for functions in (_ORIGINALS, _STAND_INS) for name, function in functions.items()}


def find_names(model: torch.nn.Module) -> None:
    """Notes where the model's code may look the functions up: it may have imported them under names of its own."""
    files = {kind.__module__ for module in model.modules() for kind in type(module).__mro__} | {"torch.nn.functional"}
    with _lock:
        for file in map(sys.modules.__getitem__, sorted(files & sys.modules.keys())):
            found = [
                (file, alias, _NAMES[id(value)]) for alias, value in list(vars(file).items()) if id(value) in _NAMES
            ]
            _places.extend([place for place in found if place not in _places])


def intercepted(
    handler: Handler, functions: Collection[str], forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """While another thread intercepts more functions than these, the handler gets those too."""
    global _users
    before, current.handler = current.handler, handler
    with _lock:
        _users += 1
        for file, alias, name in _places if functions else ():
            if name in functions and vars(file).get(alias) is _ORIGINALS[name]:  # what others have put there stays
                vars(file)[alias] = _STAND_INS[name]
                _replaced.append((file, alias, name))
    try:
        return forward(*args, **kwargs)
    finally:
        current.handler = before
        with _lock:
            _users -= 1
            while _replaced and not _users:
                file, alias, name = _replaced.pop()
                if vars(file).get(alias) is _STAND_INS[name]:
                    vars(file)[alias] = _ORIGINALS[name]


def replace_in_dynamo(router: str) -> list[tuple[ModuleType, str, Any]]:
    """Dynamo follows these assignments while it traces. Returns those that undo them."""
    from . import compiled

    before = [(file, alias, getattr(file, alias)) for file, alias, _ in _places]
    for file, alias, name in _places:
        if getattr(file, alias) is _ORIGINALS[name]:
            setattr(file, alias, functools.partial(compiled.call, router, name))
    return before
