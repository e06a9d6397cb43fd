"""Describes objects in words that are the same in another process, unless the object would behave differently."""

import hashlib
import inspect
import re
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ALWAYS_USED = ("__call__", "__getattr__", "forward")
_CHANGED_BY_DYNAMO = torch.nn.Module


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def names_in(traced: Iterable[types.CodeType]) -> frozenset[str]:
    """The names of all methods that this code may have called."""
    return frozenset(name for code in traced for name in (code.co_name, *code.co_names)).union(_ALWAYS_USED)


def identity(value: Any, methods: Collection[str]) -> str:
    """A function is known by its bytecode. So is a class, for those of its methods that are named."""
    if isinstance(value, type):
        own = (vars(base) for base in value.__mro__ if base is not _CHANGED_BY_DYNAMO)
        found = [(name, _code_of(names[name])) for names in own for name in sorted(names.keys() & methods)]
        code = f" (code {_digest(found)})" if any(code for _, code in found) else ""
        return f"{value.__module__}.{value.__qualname__}{code}"
    if isinstance(value, types.FunctionType | types.CodeType):
        name = value.co_qualname if isinstance(value, types.CodeType) else value.__qualname__
        return f"{name} (code {_digest(_code_of(value))})"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, torch.nn.Module | torch.Tensor):
        return f"a {identity(type(value), methods)}"
    # Triton's own key for a kernel covers its source, and that of all that it calls.
    sources = (getattr(each, "cache_key", None) for each in _with_wrapped_kernels(value))
    return without_addresses(repr(value)) + "".join(
        f" (code {_digest(key)})" for key in sources if isinstance(key, str)
    )


def _with_wrapped_kernels(value: Any) -> Iterator[Any]:
    while type(value).__module__.startswith("triton."):
        yield value
        value = getattr(value, "fn", None)


def _code_of(value: Any) -> Any:
    """What a function, a method or a constant of theirs does, apart from its place in its file. None for the rest."""
    if isinstance(value, types.CodeType):
        constants = [_code_of(each) or _constant(each) for each in value.co_consts]
        return value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, constants
    if isinstance(value, types.FunctionType):
        inner = inspect.unwrap(value)
        return _code_of(value.__code__), inner is not value and _code_of(inner)
    inner = getattr(value, "fget", None) if isinstance(value, property) else None
    inner = value.__func__ if isinstance(value, staticmethod | classmethod) else inner
    return inner and _code_of(inner)


def _constant(value: Any) -> Any:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
