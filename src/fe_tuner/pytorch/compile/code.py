"""One compiled graph, in the form in which AOTAutograd stores it: Inductor's code, and what we did round it."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from .. import private
from .constants import Boxed, Hoisted
from .decisions import Decision
from .replay.passes import Pair
from .replay.region import Region
from .replay.replayer import Replayer
from .session import Session

_loaded: ContextVar[list[Decision | Replayer]] = ContextVar("loaded")


@contextlib.contextmanager
def loaded_decisions() -> Iterator[list[Decision | Replayer]]:
    """Gives a list, which gets the decisions of all stored code that is loaded inside the `with`."""
    token = _loaded.set([])
    try:
        yield _loaded.get()
    finally:
        _loaded.reset(token)


class Code(private.output_code()):  # type: ignore[misc]
    """Inductor's code is stored as its key in Inductor's cache or, if it must be `portable`, in full."""

    def __init__(
        self,
        compiled: Boxed,
        hoisted: Hoisted | None,
        region: Region | None,
        decisions: list[Decision],
        session: Session,
        pair: Pair | None,
    ) -> None:
        super().__init__()
        self._hoisted, self._region, self.decisions, self._portable = hoisted, region, decisions, session.is_portable
        self._stored: Any = None
        if replayer := self._take(compiled, pair):
            replayer.adopt(session)
        private.boxed(self)

    def _take(self, compiled: Boxed, pair: Pair | None = None) -> Replayer | None:
        replayer = self._region and (pair.replayer if pair else Replayer)(self._region, compiled)
        run = replayer or compiled
        self._compiled, self._run = compiled, self._hoisted.around(run) if self._hoisted else run
        return replayer

    def __call__(self, inputs: list[Any]) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        """AOTAutograd calls this on a copy, which it then pickles."""
        storing, compiled = private.stored_code(), self._compiled
        del self._compiled, self._run
        if self._portable:
            self._stored = storing.InFull(compiled)
        elif key := private.cache_key_of(compiled):
            self._stored = storing.ByKey((key, []), getattr(compiled, "guards_expr", None))
        else:
            raise storing.Bypass("Inductor has not cached its part")
        self._stored.pre_save()

    def post_compile(self, inputs: Sequence[Any], constants: Any, settings: Any) -> None:
        """AOTAutograd calls this on what it has unpickled."""
        compiled = self._stored.load(inputs)
        if self._portable:
            private.move_to_inductors_folder(compiled)
        replayer = self._take(self._stored.post_compile(compiled, settings))
        self._stored = None  # it holds the inputs
        _loaded.get([]).extend([*self.decisions, *filter(None, [replayer])])
