"""What the public functions take for a model: a module, or one of its methods."""

import copy
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError
from . import private


class Model(NamedTuple):
    """A module, and the function of the method that is called in its place, if any."""

    module: torch.nn.Module
    method: Callable[..., Any] | None = None

    @property
    def call(self) -> Callable[..., Any]:
        return types.MethodType(self.method, self.module) if self.method else self.module

    def copy(self, shares_parameters: bool = False) -> "Model":
        """A deep copy. Unlike `deepcopy`, it takes the computed weights that `weight_norm` leaves in a module."""
        attributes = (each for module in self.module.modules() for each in vars(module).values())
        computed = (each for each in attributes if isinstance(each, torch.Tensor) and not each.is_leaf)
        known: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in computed}
        known |= {id(parameter): parameter for parameter in self.module.parameters() if shares_parameters}
        return self._replace(module=copy.deepcopy(self.module, known))

    @property
    def name(self) -> str:
        return type(self.module).__name__ + (f".{self.method.__name__}" if self.method else "")


def model_of(given: Any) -> Model:
    """The model behind a module, a method, or what `torch.compile` has made of either."""
    given = private.uncompiled(given)
    if inspect.ismethod(given) and isinstance(given.__self__, torch.nn.Module):
        return Model(require_module(given.__self__), given.__func__)
    if not isinstance(given, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module or one of its methods, not {type(given).__name__}")
    return Model(require_module(given))


def require_module(model: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("model must not be TorchScript, whose calls do not pass through Python")
    return model
