"""Copies a call's inputs into an arena, and its outputs out of it."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from ... import private

Move = Callable[[int, int, int], object]  # takes the target's address, the source's, and the bytes

_FEW = 4  # tensors, which are copied sooner one by one than in one kernel


class Copier:
    """Copies to or from `own`, which are dense tensors in an arena."""

    def __init__(self, own: Sequence[torch.Tensor], move: Move) -> None:
        self._move = move
        self._blocks = [(place, each.data_ptr(), each.nbytes) for place, each in enumerate(own) if each.numel()]
        by_dtype = defaultdict[torch.dtype, list[int]](list)
        for place, *_ in self._blocks:
            by_dtype[own[place].dtype].append(place)
        self._batches = [(places, [own[place] for place in places]) for places in by_dtype.values()]

    def fill_from(self, sources: Sequence[torch.Tensor]) -> None:
        """`own` must be vectors. Each gets all that lies between its source's first element and its last."""
        if len(self._blocks) <= _FEW:
            for place, address, nbytes in self._blocks:
                self._move(address, sources[place].data_ptr(), nbytes)
            return
        view = private.replaying().view
        for places, own in self._batches:
            private.replaying().copy_each(own, [view(sources[at], to.shape, (1,), 0) for at, to in zip(places, own)])

    def copy_to(self, targets: Sequence[torch.Tensor]) -> None:
        """The targets have the shapes and the strides of `own`."""
        if len(self._blocks) <= _FEW:
            for place, address, nbytes in self._blocks:
                self._move(targets[place].data_ptr(), address, nbytes)
            return
        for places, own in self._batches:
            private.replaying().copy_each([*map(targets.__getitem__, places)], own)
