"""Makes the fast model from a saved file."""

import functools
import logging
from pathlib import Path
from typing import Any

import torch

from ....cache import open_store
from ....cache.bundle import SavedModel, open_bundle
from ....cache.layered import Layered
from ....errors import ArgumentError
from ... import private
from ...models import Model
from .. import compile_in
from ..options import Settings, checked
from .environment import made_for
from .serving import SavedCode, served

log = logging.getLogger("fe_tuner")


def code_options(settings: Settings, config: dict[str, Any]) -> dict[str, Any]:
    """The options that shape compiled code or restrict its plans, where they are set. A file keeps them."""
    names, search = ("constant_weights", "max_workspace", "forms"), settings.search
    ours = {name: getattr(search, name) for name in names if getattr(search, name) != search._field_defaults[name]}
    return ours | {name: value for name, value in sorted(config.items()) if name != "freezing"}


def load(model: Model, path: Path, options: dict[str, Any]) -> Any:
    if not path.is_file():
        raise ArgumentError(f"there is no saved model at {path}")
    bundle = open_bundle(path)
    files, saved = bundle.model_files(), bundle.model
    settings, config = checked(_known(saved.options if saved else {}) | options)
    config |= {"freezing": False}
    session = settings.new_session(Layered(bundle, open_store(settings.cache)))
    session.watch([model.module])

    def fe_tuner(module: torch.fx.GraphModule, inputs: Any) -> Any:
        return compile_in(module, inputs, session, config)

    compiled = torch.compile(model.call, backend=fe_tuner)
    if differences := _differences(saved, model, code_options(settings, config)):
        log.warning("%s will be compiled, with the plans in %s that still hold: %s", model.name, path, differences)
        return compiled
    code = SavedCode(model, files, session, config)
    if model.method:
        return functools.update_wrapper(served(model, code, compiled, path), compiled)
    compiled.forward = functools.update_wrapper(served(model, code, compiled.forward, path), compiled.forward)
    return compiled


def _known(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a file's options that this PyTorch and this fe_tuner take."""
    known = {}
    for name, value in options.items():
        try:
            checked({name: value})
            known[name] = value
        except ArgumentError:
            log.warning("ignoring the saved option %s=%r, which is not known here", name, value)
    return known


def _differences(saved: SavedModel | None, model: Model, options: dict[str, Any]) -> str:
    """Why the file's code cannot run here, if it cannot."""
    if not (saved and saved.calls and private.saving()):
        return "it has no code" + (f" for PyTorch {torch.__version__}" if saved and saved.calls else "")
    then = {"the model": saved.name, **saved.made_for, **saved.options}
    now = {"the model": model.name, **made_for(model.module), **options}
    changed = (name for name in then | now if then.get(name) != now.get(name))
    return "; ".join(f"{name} was {then.get(name, 'not set')}, and is {now.get(name, 'not set')}" for name in changed)
