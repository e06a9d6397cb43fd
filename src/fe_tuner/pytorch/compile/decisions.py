"""What a session decided during one compilation, kept with the compiled code so that it can be used again.

`holds` asks a session again, and tells whether it decides the same. `adopt` makes it so without asking. Either one
registers the layers that the code calls by name.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..aten import Call
from ..eager.signatures import Passes
from .attention import Varying
from .session import Blueprint, Session

_LOST = "PyTorch was faster where the model was saved"


class Remark(NamedTuple):
    """Rows of the summary for calls that no graph can express."""

    passes: Passes

    def holds(self, session: Session) -> bool:
        self.adopt(session)
        return True

    def adopt(self, session: Session) -> None:
        session.router.note(self.passes)


class Outlook(NamedTuple):
    """The layers that a rewrite expected to ask for."""

    layers: list[tuple[Blueprint, tuple[int, ...]]]
    device: torch.device

    def holds(self, session: Session) -> bool:
        if any(session.needs_notice(*layer) for layer in self.layers):
            session.expect(self.layers, self.device)
        return True

    def adopt(self, session: Session) -> None:
        """Do nothing, since nothing will be tuned."""


class Proposed(NamedTuple):
    """A fusion, and the name of its layer if it won."""

    blueprint: Blueprint
    shape: tuple[int, ...]
    device: torch.device
    layer: str | None

    def holds(self, session: Session) -> bool:
        return session.accept(self.blueprint, self.shape, self.device) == self.layer

    def adopt(self, session: Session) -> None:
        graph = self.blueprint.graph(self.shape)
        if self.layer:
            session.add_layer(self.layer, self.blueprint, graph)
        else:
            session.note(repr(graph), f"{self.blueprint.words}; {_LOST}")


class Routed(NamedTuple):
    """A call of attention, and the name of its layer if it won."""

    call: Call
    layers: dict[str, str]

    def holds(self, session: Session) -> bool:
        return session.router.layers_for(self.call) == self.layers

    def adopt(self, session: Session) -> None:
        if self.layers:
            session.router.layers_for(self.call, self.layers)
        else:
            session.note(repr(self.call.graphs["forward"]), _LOST)


Decision = Remark | Outlook | Proposed | Routed | Varying


@contextlib.contextmanager
def journal(session: Session) -> Iterator[list[Decision]]:
    """Gives a list for a compilation's decisions, to which the session's router adds its own."""
    decisions: list[Decision] = []

    def listen(call: Call | None, layers: dict[str, str], passes: Passes) -> None:
        if (decision := Routed(call, layers) if call else Remark(passes)) not in decisions:
            decisions.append(decision)

    before, session.router.listener = session.router.listener, listen
    try:
        yield decisions
    finally:
        session.router.listener = before
