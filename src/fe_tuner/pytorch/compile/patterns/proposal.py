"""The argument and the result of a pattern's `proposals`."""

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
    """A graph to replace `chain.last`. Its operands' nodes exist already, and are erased if it is rejected."""

    fused: Fused
    operands: list[fx.Node]
    chain: Chain
