"""Turns the outputs that a run has left in an arena into tensors that the next run does not touch."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ... import private
from ..addresses import borrowed, end_of, is_dense, retyped
from .copies import Copier, Move
from .loans import Lender
from .region import Region

Inputs = Sequence[Any] | Mapping[int, Any]  # by their places, of which the fixed and the copied ones are enough


class _View(NamedTuple):
    place: int  # among the outputs
    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in elements, from the base's first


class Results:
    """How a run's outputs lie in memory. It keeps none of them alive.

    What the caller can see is copied out, a whole storage at a time, so that aliases stay aliases. What a forward pass
    only saves stays where it is, and is lent. An alias of an input becomes one of the caller's input, unless it is only
    saved and that input is among the `staged` ones, whose copy is then lent. The region's `casts` are made on the way.
    """

    def __init__(
        self, region: Region, inputs: Inputs, outputs: Sequence[Any], staged: Collection[int], move: Move
    ) -> None:
        self._device, self._template = region.device, list(outputs)
        # The bases are some inputs, the copies, and then those bases in other dtypes.
        self._retyped: list[tuple[int, torch.dtype]] = []
        self._views: list[_View] = []
        self._whole: list[tuple[int, int]] = []  # an output, and the base that it is
        self._passed_on: list[tuple[int, int]] = []  # an output, and the input that it is
        self._repeated: list[tuple[int, int]] = []  # an output, and the earlier one that it is
        self._casts = [place for group in region.casts for place in group]
        self._narrow = [self._borrowed_like(outputs[place]) for place in self._casts]
        for place in self._casts:
            self._template[place] = None
        of_inputs, copied, lent = self._sort(region, inputs, staged)
        bases = [(inputs[own], [place]) for place, own in of_inputs.items()]
        self._inputs, originals = list(of_inputs.values()), []
        for (address, nbytes), places in copied.items():
            dtype = min((outputs[place].dtype for place in places), key=lambda each: each.itemsize)
            first = outputs[places[0]]
            original = borrowed(address, nbytes // dtype.itemsize, dtype, self._device)
            if len(places) == 1 and nbytes and first.nbytes == nbytes and is_dense(first):
                original = self._borrowed_like(first)
                self._whole.append((places.pop(), len(bases)))
            originals.append(original)
            bases.append((original, places))
        self._layouts = [(tuple(each.shape), each.stride(), each.dtype) for each in originals]
        self._layouts += [(tuple(each.shape), each.stride(), torch.float32) for each in self._narrow]
        self._copier, self._count = Copier(originals, move), len(originals)
        self.lender = Lender({place: outputs[place] for place in lent}) if lent else None
        for number, (base, places) in enumerate(bases):
            for place in places:
                self._add_view(place, outputs[place], number, base, len(bases))

    def _borrowed_like(self, dense: torch.Tensor) -> torch.Tensor:
        vector = borrowed(dense.data_ptr(), dense.numel(), dense.dtype, self._device)
        return private.replaying().view(vector, dense.shape, dense.stride(), 0)

    def _sort(
        self, region: Region, inputs: Inputs, staged: Collection[int]
    ) -> tuple[dict[int, int], dict[tuple[int, int], list[int]], list[int]]:
        """The outputs that are views of an input, those to copy by their memory, and those to lend.

        It takes them out of the template.
        """
        of_inputs, copied, lent = {}, defaultdict[tuple[int, int], list[int]](list), []
        places = (*region.fixed, *region.copied)
        owners = {inputs[place].untyped_storage(): place for place in places}
        given, first = {id(inputs[place]): place for place in places}, dict[tuple[int, bool], int]()
        for place, output in enumerate(self._template):
            if not (isinstance(output, torch.Tensor) and output.device == self._device):
                continue
            self._template[place], storage = None, output.untyped_storage()
            is_saved = region.returned is not None and place >= region.returned
            owner = given.get(id(output), owners.get(storage))
            if first.setdefault((id(output), is_saved), place) != place:
                self._repeated.append((place, first[id(output), is_saved]))
            elif not output.numel():
                copied[0, 0].append(place)
            elif is_saved and (owner is None or owner in staged):
                lent.append(place)
            elif owner is None:
                copied[storage.data_ptr(), storage.nbytes()].append(place)
            elif region.is_backward and owner not in region.copied:  # a gradient in the place of a saved tensor
                copied[output.data_ptr(), end_of(output) - output.data_ptr()].append(place)
            elif output is inputs[owner]:
                self._passed_on.append((place, owner))
            else:
                of_inputs[place] = owner
        return of_inputs, copied, lent

    def _add_view(self, place: int, output: torch.Tensor, number: int, base: torch.Tensor, bases: int) -> None:
        if base.dtype != output.dtype:
            if (number, output.dtype) not in self._retyped:
                self._retyped.append((number, output.dtype))
            number = bases + self._retyped.index((number, output.dtype))
        offset = -((base.data_ptr() - output.data_ptr()) // output.itemsize) if output.numel() else 0
        self._views.append(_View(place, number, tuple(output.shape), output.stride(), offset))

    def allocate(self, empty: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        """The memory for one call's copies. `empty` takes a shape, strides and a dtype."""
        return [*itertools.starmap(empty, self._layouts)]

    def take(self, inputs: Inputs, copies: list[torch.Tensor]) -> tuple[list[Any], torch.UntypedStorage | None]:
        """The outputs of a call with these inputs, and the one storage of those that are lent, if any are."""
        view, outputs, lent = private.replaying().view, self._template.copy(), None
        copies, wide = copies[: self._count], copies[self._count :]
        self._copier.copy_to(copies)
        if wide:
            private.replaying().copy_each(wide, self._narrow)
            for place, each in zip(self._casts, wide):
                outputs[place] = each
        bases = [*map(inputs.__getitem__, self._inputs), *copies]
        if self.lender:
            for place, each in zip(self.lender.places, self.lender.lend()):
                outputs[place] = each
            lent = each.untyped_storage()
        bases += [retyped(bases[number], dtype) for number, dtype in self._retyped]
        for place, base, shape, strides, offset in self._views:
            outputs[place] = view(bases[base], shape, strides, offset)
        for place, base in self._whole:
            outputs[place] = bases[base]
        for place, own in self._passed_on:
            outputs[place] = inputs[own]
        for place, earlier in self._repeated:
            outputs[place] = outputs[earlier]
        return outputs, lent
