"""Handles the pickling of an accelerated module, and its replication by nn.DataParallel."""

import logging
import pickle
import types
from typing import Any

import torch

from ..private import REPLICATE
from .router import router_of

log = logging.getLogger("fe_tuner")


class PickleNotice:
    """An attribute that warns when its module is pickled. It unpickles as `()`, so loading needs no fe_tuner."""

    def __init__(self, hides_a_forward: bool) -> None:
        self._hides_a_forward = hides_a_forward

    def __deepcopy__(self, memo: object) -> "PickleNotice":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._hides_a_forward:  # the copy would run its class's forward
            raise pickle.PicklingError("a module of this model has a forward of its own; call undo(model) first")
        log.warning("a pickled model does not keep its plans; call accelerate on it after it is loaded")
        return tuple, ()


def _replicate(self: torch.nn.Module) -> torch.nn.Module:
    """Replicate the module, and bind its routed methods to the replica so that they use the replica's weights."""
    replica = getattr(type(self), REPLICATE)(self)
    for name, method in vars(self).items():
        if router_of(method):
            vars(replica)[name] = types.MethodType(method.__func__, replica)
    vars(replica).pop(REPLICATE)
    return replica


_replicate.__name__ = REPLICATE  # so that pickle stores the class's own method


def follow_replicas(module: torch.nn.Module) -> None:
    vars(module)[REPLICATE] = types.MethodType(_replicate, module)
