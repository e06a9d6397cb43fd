"""The public functions `save`, `load` and `refresh`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from ..models import model_of


def save(model: Any, path: str | os.PathLike[str], examples: Sequence[Any], **options: Any) -> None:
    """Tune and compile a module, or one of its methods, and write its plans and its code to one file, with no weights.

    An example is a tuple of arguments or a dict of keyword arguments. Sizes that differ among the examples may take
    other values too. `options` are the backend's. The model is left as it was.
    """
    from ..compile.saved import examples as given
    from ..compile.saved import saving

    saving.save(model_of(model), _path(path), given.checked_examples(examples), options)


def load(model: Any, path: str | os.PathLike[str], **options: Any) -> Any:
    """What `torch.compile` would make of the model, from a file that `save` wrote. The file holds code, so trust it.

    Where the file does not fit, this says what differs, and compiles with the plans that still hold.
    """
    from ..compile.saved import loading

    return loading.load(model_of(model), _path(path), options)


def refresh(model: Any) -> None:
    """Fold the model's constant weights again, in place, after a change that PyTorch does not count.

    An edit through `.data` is one, such as the merging of a LoRA. With live weights, this does nothing.
    """
    module = model_of(model).module
    if folded := sys.modules.get("fe_tuner.pytorch.compile.folded"):  # or else nothing has been compiled
        folded.fold_again([*module.parameters(), *module.buffers()])


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "" or "\0" in str(path):
        raise ArgumentError(f"path must be the path of a file, not {path!r}")
    return Path(os.path.realpath(os.path.expanduser(path)))  # a link stays a link
