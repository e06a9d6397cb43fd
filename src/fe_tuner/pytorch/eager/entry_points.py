"""The modules and methods through which a program may enter a model."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .stand_ins import makes_a_call


def parts(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The submodules that may be called outside the model's `forward`, as a VAE's `decode` calls its decoder."""
    for child in model.children():
        if isinstance(child, torch.jit.ScriptModule) or _is_simple(child):
            continue
        kind: Any = type(child)
        is_container = kind.forward is torch.nn.Module.forward
        if not is_container or calling_methods(kind):
            yield child
        if is_container or _other_methods(kind) or isinstance(child, torch.nn.DataParallel):
            yield from parts(child)


def calling_methods(kind: type) -> list[str]:
    """The methods beside `forward` that themselves call a convolution or attention."""
    return [name for name, method in _other_methods(kind).items() if makes_a_call(inspect.unwrap(method))]


@functools.cache
def _other_methods(kind: type) -> dict[str, Callable[..., Any]]:
    """The public methods that a class adds to PyTorch's."""
    names = (name for name in dir(kind) if name[0] != "_" and not hasattr(torch.nn.Module, name))
    found = {name: inspect.getattr_static(kind, name, None) for name in names}
    return {
        name: method
        for name, method in found.items()
        if inspect.isfunction(method) and not str(method.__module__).startswith("torch.")
    }


def _is_simple(module: torch.nn.Module) -> bool:
    """Whether it is one of PyTorch's own simple layers, other than a convolution."""
    file = type(module).__module__
    return file.startswith("torch.nn.modules.") and not file.endswith(".conv") and not list(module.children())
