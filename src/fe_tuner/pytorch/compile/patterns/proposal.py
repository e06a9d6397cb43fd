"""What a pattern is told, and what it proposes."""

from typing import NamedTuple

from torch import fx

from ..session import Fused
from ..weights import Weights
from .chain import Chain


class Context(NamedTuple):
    weights: Weights
    constant_weights: bool
    channels_last: bool = False  # whether activations are, because convolutions have become layers


class Proposal(NamedTuple):
    """A graph to run in the place of `chain.last`. Its operands are in the graph already, and go if it is not taken."""

    fused: Fused
    operands: list[fx.Node]
    chain: Chain
