"""Which of a forward pass's outputs are which of its backward pass's inputs, as seen in one step."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .region import Region


class _Blank(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "_Blank":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def allocate(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Wiring(NamedTuple):
    """It keeps no tensor alive."""

    saved: dict[int, int]  # the place of an output, by that of an input
    others: dict[int, Any]  # a number, or how to make a tensor like a gradient, by the place of an input

    def inputs(self, outputs: Sequence[Any]) -> list[Any]:
        """The backward pass's inputs after a forward pass with these outputs. The gradients have no values."""
        found = {place: each.allocate() if isinstance(each, _Blank) else each for place, each in self.others.items()}
        found |= {place: outputs[source] for place, source in self.saved.items()}
        return [found[place] for place in range(len(found))]


def saved_places(forward: Region, outputs: Sequence[Any]) -> dict[Hashable, int]:
    """The places of the tensors that a forward pass has saved, by what tells them apart. Autograd makes new objects."""
    saved = list(enumerate(outputs))[forward.returned :]
    return {_identity(each): place for place, each in saved if isinstance(each, torch.Tensor)}


def wiring_of(backward: Region, inputs: Sequence[Any], places: dict[Hashable, int]) -> Wiring | None:
    """None unless that forward pass has saved all that these inputs hold, but for their gradients."""
    wiring, gradients = Wiring({}, {}), set(backward.copied)
    for place, each in enumerate(inputs):
        if not isinstance(each, torch.Tensor):
            wiring.others[place] = each
        elif place not in gradients and (identity := _identity(each)) in places:
            wiring.saved[place] = places[identity]
        else:
            wiring.others[place] = _Blank.like(each)
    return wiring if wiring.saved.keys() >= {*backward.fixed, *backward.scalars} else None


def _identity(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), _Blank.like(tensor)
