"""Looks up private names of PyTorch's. Plans need two, and `pytorch/private.py` has the rest."""

import functools
import logging
import pkgutil
from types import SimpleNamespace
from typing import Any


@functools.cache
def find(consequence: str, **paths: str) -> Any:
    """A namespace of the objects at these paths below `torch`. If one is missing: None, and one warning."""
    try:
        return SimpleNamespace(**{name: pkgutil.resolve_name(f"torch.{path}") for name, path in paths.items()})
    except (ImportError, AttributeError) as error:
        logging.getLogger("fe_tuner").warning("this PyTorch lacks a name that we use (%s), so %s", error, consequence)
        return None


def shortcuts() -> Any:
    """What the code from torch.compile calls too. Each saves over a microsecond."""
    stream, empty = "_C:_cuda_getCurrentRawStream", "_C._dynamo.guards:_empty_strided_cuda"
    return find("calls cost the host more", current_stream=stream, empty=empty)
