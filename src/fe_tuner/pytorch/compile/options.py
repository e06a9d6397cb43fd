"""The backend's options, and the session that each set of them shares."""

import functools
import inspect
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
_OPTIONS = (*_SEARCH_OPTIONS, "on_miss", "cache", "record_misses", "cuda_graphs")


class Settings(NamedTuple):
    """Our own options, checked."""

    search: Options
    cache: Path
    on_miss: str | None
    record_misses: Path | None
    cuda_graphs: bool

    def new_session(self, store: Store, is_portable: bool = False) -> Session:
        search = self.search._replace(constant_weights=False)
        chooser = Chooser(search, store, self.on_miss or "tune", self.record_misses)
        # By default no running model waits for a search, unless the options ask for a deep one.
        later = self.on_miss or ("tune" if search.search == "deep" else "nearest")
        return Session(
            chooser, self.search.constant_weights, is_portable, chooser.with_on_miss(later), self.cuda_graphs
        )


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
    on_miss = arguments.choice("on_miss", given["on_miss"], ON_MISS) if "on_miss" in given else None
    cache = open_store(given.get("cache")).location
    has_its_own = inductor and config.get("triton.cudagraphs", inductor.config.triton.cudagraphs)
    cuda_graphs = arguments.flag("cuda_graphs", given.get("cuda_graphs", True)) and not has_its_own
    return Settings(search, cache, on_miss, misses_file(given.get("record_misses")), cuda_graphs), config


def is_an_argument(model: Any, name: str) -> bool:
    """Whether a keyword is for the model: it takes that name, which is no option, nor a slip for one."""
    if name in (*_OPTIONS, "mode") or name in private.compiler().config.get_config_copy():
        return False
    parameters = inspect.signature(getattr(model, "forward", model)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return name in parameters or (takes_any and not arguments.suggestion(name, _OPTIONS))


def session_for(options: Mapping[str, Any], mode: str | None) -> tuple[Session, dict[str, Any]]:
    """The session for `torch.compile`'s options, and the settings that go to Inductor."""
    settings, config = checked(options, mode)
    return _shared_session(settings), config


@functools.cache
def _shared_session(settings: Settings) -> Session:
    return settings.new_session(open_store(settings.cache))
