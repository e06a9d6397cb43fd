"""The backend's options, and the session that each set of them shares."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ... import arguments
from ...cache import Store, open_store
from ...errors import ArgumentError
from ...search.options import Options
from ...workload.misses import misses_file
from .. import private
from ..choose import ON_MISS, Chooser
from .session import Session

_SEARCH_OPTIONS = ("limit", "search", "budget", "max_workspace", "forms", "constant_weights")
_OPTIONS = (*_SEARCH_OPTIONS, "on_miss", "cache", "record_misses")


class Settings(NamedTuple):
    """Our own options, checked."""

    search: Options
    cache: Path
    on_miss: str
    record_misses: Path | None

    def new_session(self, store: Store, is_portable: bool = False) -> Session:
        chooser = Chooser(self.search._replace(constant_weights=False), store, self.on_miss, self.record_misses)
        return Session(chooser, self.search.constant_weights, is_portable)


def checked(options: Mapping[str, Any], mode: str | None = None) -> tuple[Settings, dict[str, Any]]:
    """Our settings among `torch.compile`'s options, and those that go to Inductor."""
    inductor, given = private.compiler(), {name.replace("-", "_"): value for name, value in options.items()}
    mode = given.pop("mode", mode)  # torch.compile refuses a mode beside options
    config = dict(inductor.mode_options(mode) if inductor and mode else {})
    others = given.keys() - set(_OPTIONS)
    known = inductor.config.get_config_copy() if inductor and others else given
    for name in others:
        if name not in known:
            hint = arguments.suggestion(name, [*_OPTIONS, *known])
            raise ArgumentError(f"options has {name!r}, which neither fe_tuner nor Inductor knows{hint}")
        config[name] = given.pop(name)
    if inductor and config.get("freezing", inductor.config.freezing):
        given.setdefault("constant_weights", True)
    search = Options().updated(**{name: given[name] for name in _SEARCH_OPTIONS if name in given})
    on_miss = arguments.choice("on_miss", given.get("on_miss", "tune"), ON_MISS)
    cache = open_store(given.get("cache")).location
    return Settings(search, cache, on_miss, misses_file(given.get("record_misses"))), config


def session_for(options: Mapping[str, Any], mode: str | None) -> tuple[Session, dict[str, Any]]:
    """The session for `torch.compile`'s options, and the settings that go to Inductor."""
    settings, config = checked(options, mode)
    return _shared_session(settings), config


@functools.cache
def _shared_session(settings: Settings) -> Session:
    return settings.new_session(open_store(settings.cache))
