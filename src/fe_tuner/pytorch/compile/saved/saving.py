"""Tunes and compiles a model for its examples, and writes the file."""

import functools
import json
import logging
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ....cache import Store, open_store
from ....cache.bundle import SavedModel, require_replaceable, write_bundle
from ....cache.choose import best
from ....cache.entry import Entry
from ....cache.layered import Layered
from ....cache.store import File, Folder
from ....errors import ArgumentError
from ....files import write_fault
from ....hardware import Platform
from ... import private
from ...choose import listening
from ...eager.acceleration import undo
from ...models import Model
from ...switches import kept_random_state
from .. import compile_module
from ..options import checked
from ..session import Session
from .environment import inductors_files_in, kept_files, made_for, platform_of
from .examples import Arguments, Outline, with_varying_sizes
from .guards import Unfit
from .loading import code_options
from .serving import INDUCTORS, OUTLINES, VARIANT
from .variant import Variant, compile_variant, scope_of

log = logging.getLogger("fe_tuner")


def save(model: Model, path: Path, examples: list[Arguments], options: dict[str, Any]) -> None:
    settings, config = checked(options)
    config |= {"freezing": False}  # which would put the weights into the code
    try:
        kept_options = json.loads(json.dumps(code_options(settings, config)))
    except TypeError as error:
        raise ArgumentError(f"only plain options can be saved: {error}") from None
    require_replaceable(path)
    if fault := write_fault(path.parent):
        raise ArgumentError(f"cannot write {path}: {fault}")
    keys: set[str] = set()
    with tempfile.TemporaryDirectory(prefix="fe_tuner_") as folder, listening(lambda graph, _: keys.add(graph.key)):
        store = open_store(settings.cache)
        if store.write_fault("00"):  # what is tuned now must still reach the file
            store = Layered(store, Folder(Path(folder, "plans")))
        session = settings.new_session(store, is_portable=True)
        with torch.inference_mode(False), torch.no_grad(), kept_random_state():
            try:
                outlines, files = _code(model, examples, session, config, Path(folder, "inductor"))
            except Unfit as unfit:
                outlines, files = [], {}
                _tune(model, examples, settings.new_session(store), config)
                log.warning("%s holds only plans, so %s is compiled when it is loaded: %s", path, model.name, unfit)
        step = dict(session.first_step or {}) if outlines else {}
        saved = SavedModel(model.name, made_for(model.module), kept_options, list(map(str, outlines)), step)
        write_bundle(path, _served_entries(store, sorted(keys), platform_of(model.module)), saved, files)


def _code(
    model: Model, examples: list[Arguments], session: Session, config: dict[str, Any], folder: Path
) -> tuple[list[Outline], dict[str, bytes]]:
    """The outline of each variant, and the model's files. Raises Unfit."""
    if not (dynamo := private.saving()):
        raise Unfit(f"PyTorch {torch.__version__} cannot save compiled code")
    if config.get("triton.cudagraphs"):
        raise Unfit("Inductor's CUDA graphs cannot be saved")
    with inductors_files_in(folder):
        dynamo.clear_caches()  # or what is in memory would not be written there
        try:
            variants = list(_variants(model, examples, session, config))
        finally:
            dynamo.clear_caches()
    outlines = [outline for outline, _ in variants]
    files = {VARIANT.format(number): variant.dumps() for number, (_, variant) in enumerate(variants)}
    files |= {INDUCTORS + name: data for name, data in kept_files(folder).items()}
    return outlines, files | {OUTLINES: pickle.dumps(outlines)}


def _variants(
    model: Model, examples: list[Arguments], session: Session, config: dict[str, Any]
) -> Iterator[tuple[Outline, Variant]]:
    """One for each example's own sizes, and then enough with sizes that vary to take every example."""
    made: list[tuple[Outline, Variant]] = []
    for example, outline in [*((each, Outline.of(each)) for each in examples), *with_varying_sizes(examples)]:
        scope = scope_of(twin := _twin(model), *example.copy())
        if not any(own.takes(outline) and variant.check_for(scope).check(scope) for own, variant in made):
            made.append((outline, variant := compile_variant(twin, example, outline, session, config)))
            if not variant.check_for(scope).check(scope):
                raise Unfit("its guards fail on its own example")
            variant.function(session, config)(**scope)  # Inductor tunes its kernels in their first call
            yield made[-1]


def _tune(model: Model, examples: list[Arguments], session: Session, config: dict[str, Any]) -> None:
    backend = functools.partial(compile_module, session=session, config=config)
    with private.unlimited_compilations():
        for example in map(Arguments.copy, examples):
            torch.compile(_twin(model).call, backend=backend, dynamic=False)(*example.args, **example.kwargs)


def _twin(model: Model) -> Model:
    """A copy to run, whose buffers and attributes may change."""
    twin = model.copy(shares_parameters=True)
    undo(twin.module)
    return twin


def _served_entries(store: Store, keys: Iterable[str], platform: Platform | None) -> Iterator[tuple[str, bytes]]:
    """The path and the contents of each entry that a request for one of these graphs could be served."""
    for key in keys:
        alike: dict[Any, dict[int, tuple[File, Entry]]] = defaultdict(dict)
        for file, entry in store.sound_files(key):
            if platform in (None, entry.platform):
                alike[entry.platform, entry.restrictions][id(entry)] = file, entry
        for group in alike.values():
            file, _ = group[id(best(entry for _, entry in group.values()))]
            yield file.path, file.data
