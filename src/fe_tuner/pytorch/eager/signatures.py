"""Recognizes a call that has been routed before."""

import copy
from collections.abc import Callable
from operator import call as call_it
from typing import Any

import torch

from .. import private
from ..aten import Function, split
from ..switches import getters
from .routes import Route

Passes = tuple[tuple[str, str, str], ...]  # for each pass: what it computes, where it runs, and why


def _guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A function that tells whether tensors match these in type, device, dtype, shape, strides, grad and modes."""
    if len(set(map(id, tensors))) == len(tensors):
        return private.modes().TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    guards = list(map(_guard, tensors))  # a single guard refuses a tensor that is passed twice
    return lambda *others: all(map(call_it, guards, others))


class Signature:
    """A call's route, and all that decided it: the function, the arguments but for their data, and the switches."""

    def __init__(self, function: Function, args: Any, kwargs: Any, route: Route | None, passes: Passes) -> None:
        operands, settings = split(function, args, kwargs)
        self.fits, self.settings = _guard(*operands), copy.deepcopy(settings)
        self.getters = getters(function.op, operands[0].dtype)
        self.state = [getter() for getter in self.getters]
        self.apply, self.passes, self.calls = route and route.apply, passes, 0
        self.followers: list[Signature] = []  # the other calls of the last forward that began with this one, reversed
        # A later call can be compared with this without parsing, if the operands were passed by position.
        self.operands, self.spelling = len(operands), None
        if len(args) >= len(operands):
            self.spelling = copy.deepcopy((function.name, len(args), args[len(operands) :], kwargs))
