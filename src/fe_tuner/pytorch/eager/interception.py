"""Hands a model's calls of PyTorch's functions to a handler, in one thread, for as long as its forward runs.

The functions are replaced by name, because a TorchFunctionMode would slow every other operator down.
"""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..aten import Function

Handler = Callable[[Function, Any, Any], torch.Tensor]


class _Thread(threading.local):
    handler: Handler | None = None


current = _Thread()
_lock = threading.Lock()
_users = 0
places: list[tuple[ModuleType, str, Function, Any]] = []  # module, name in it, function, stand-in
_replaced: list[tuple[ModuleType, str, Function, Any]] = []


def intercepted(handler: Handler, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run `forward`, and give its calls of the functions to the handler."""
    before = begin(handler)
    try:
        return forward(*args, **kwargs)
    finally:
        end(before)


def begin(handler: Handler) -> Handler | None:
    """Start to intercept. Returns the handler to give to `end`."""
    global _users
    before, current.handler = current.handler, handler
    with _lock:
        _users += 1
        for place in places:
            file, alias, function, stand_in = place
            if vars(file).get(alias) is function.original:  # another library's patch is left alone
                vars(file)[alias] = stand_in
                _replaced.append(place)
    return before


def end(before: Handler | None) -> None:
    global _users
    current.handler = before
    with _lock:
        _users -= 1
        while _replaced and not _users:
            file, alias, function, stand_in = _replaced.pop()
            if vars(file).get(alias) is stand_in:
                vars(file)[alias] = function.original
