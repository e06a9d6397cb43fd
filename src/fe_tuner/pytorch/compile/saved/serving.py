"""Sends each call of a loaded model to the saved code that fits it, or else to `torch.compile`."""

import functools
import logging
import pickle
import tempfile
import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import private
from ...models import Model
from ..session import Session
from .environment import inductors_files_in, restore_files
from .examples import Arguments, Outline
from .guards import Scope, Unfit
from .variant import Variant, scope_of

log = logging.getLogger("fe_tuner")

OUTLINES, VARIANT, INDUCTORS = "outlines.pickle", "variants/{}.pickle", "inductor/"  # the names of the model's files

_MOST_SIZES, _MOST_WARNINGS = 4096, 8


class _Ready(NamedTuple):
    guards: Any
    function: Callable[..., Any]


class SavedCode:
    """Loads each variant when a call first needs it, so that a file with many starts as soon as one with few."""

    def __init__(self, model: Model, files: Mapping[str, bytes], session: Session, config: dict[str, Any]) -> None:
        self._model, self._files, self._session, self._config = model, files, session, config
        self._outlines: list[Outline] = pickle.loads(files[OUTLINES])
        self._functions: dict[int, Callable[..., Any]] = {}
        self._tried: dict[tuple[Any, ...], _Ready | str] = {}
        self._lock = threading.Lock()

    def find(self, call: Arguments) -> _Ready | str:
        """The first variant whose guards pass, or why there is none."""
        outline, scope, reasons = Outline.of(call), scope_of(self._model, *call), []
        with self._lock:
            for number in (number for number, own in enumerate(self._outlines) if own.takes(outline)):
                if (attempt := (number, self._circumstances(call))) not in self._tried:
                    self._tried[attempt] = self._ready(number, scope)
                ready = self._tried[attempt]
                if not isinstance(ready, str) and (result := ready.guards.check_verbose(scope)).result:
                    return ready
                reasons.append(ready if isinstance(ready, str) else _failure(result))
        return reasons[-1] if reasons else f"it was saved for {' and '.join(map(str, self._outlines))}, not {outline}"

    def _circumstances(self, call: Arguments) -> tuple[Any, ...]:
        """What may differ between two calls of one outline, for which guards are worth building again."""
        tensors = tuple((type(each), each.requires_grad, each.is_inference()) for each in call.tensors())
        switches = private.saving().GlobalStateGuard().__getstate__()
        return tensors, switches, torch.is_inference_mode_enabled(), self._model.module.training

    def _ready(self, number: int, scope: Scope) -> _Ready | str:
        try:
            variant: Variant = pickle.loads(self._files[VARIANT.format(number)])
            guards = variant.check_for(scope)
        except Unfit as unfit:
            return str(unfit)
        except (ImportError, AttributeError) as error:
            return f"it was saved with something that is now missing ({error})"
        if number not in self._functions:
            with inductors_files_in(Path(self._folder.name)):
                self._functions[number] = variant.function(self._session, self._config)
        return _Ready(guards, self._functions[number])

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        """Inductor runs its code from files, and its cache may be read-only."""
        folder = tempfile.TemporaryDirectory(prefix="fe_tuner_", ignore_cleanup_errors=True)
        files = {name.removeprefix(INDUCTORS): data for name, data in self._files.items() if name.startswith(INDUCTORS)}
        restore_files(files, Path(folder.name))
        return folder


def _failure(result: Any) -> str:
    first, *others = result.verbose_code_parts
    if others and "size()" in first:  # the guards on sizes that vary fail as one
        return "these sizes take another path through the model than the examples' did"
    return f"this does not hold: {' '.join(first.partition('(HINT')[0].split())}"


def served(model: Model, code: SavedCode, compiled: Callable[..., Any], path: Path) -> Callable[..., Any]:
    """A function that runs the saved code where it can, and `compiled` elsewhere."""
    module, method = model
    by_sizes: dict[Hashable, _Ready] = {}
    warned: set[str] = set()

    def call(*args: Any, **kwargs: Any) -> Any:
        sizes = tuple([each.shape for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)])
        ready: _Ready | str | None = by_sizes.get(sizes)
        if not (isinstance(ready, _Ready) and ready.guards.check(scope_of(model, args, kwargs))):
            ready = code.find(Arguments(args, kwargs))
            if isinstance(ready, str):
                if ready not in warned and len(warned) < _MOST_WARNINGS:
                    warned.add(ready)
                    log.warning("compiling %s, since the code in %s does not fit: %s", model.name, path, ready)
                return compiled(*args, **kwargs)
            if len(by_sizes) < _MOST_SIZES:
                by_sizes[sizes] = ready
        return ready.function(module, method, args, kwargs)

    return torch.compiler.disable(call)
