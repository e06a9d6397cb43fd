"""Finds the addresses in a plan's kernel parameters, by comparing calls that differ in nothing else."""

from collections.abc import Sequence
from typing import NamedTuple


class Pointer(NamedTuple):
    word: int  # its position among the parameters' 8-byte words
    buffer: int  # the position of the address that it follows
    offset: int  # from that address


def trial_addresses(base: int, count: int, workspace: int) -> list[list[int]]:
    """Two sets of addresses within 1 KiB times `count` of `base`. Between them, each address moves by its own distance.

    The second is aligned as badly as a call allows, so that it shows a plan that depends on alignment.
    """
    aligned = [base + 1024 * (position + 1) for position in range(count)]
    return [aligned, [base + (256 if position >= workspace else 16) * (2 * position + 1) for position in range(count)]]


def find_pointers(calls: Sequence[Sequence[int]], addresses: Sequence[Sequence[int]]) -> list[Pointer] | None:
    """`calls` has the words of each call. None unless each word stays the same or follows exactly one address."""
    pointers = []
    for word, values in enumerate(zip(*calls, strict=True)):
        if len(set(values)) > 1:
            offsets = [{value - at for value, at in zip(values, buffer, strict=True)} for buffer in zip(*addresses)]
            followed = [Pointer(word, buffer, *found) for buffer, found in enumerate(offsets) if len(found) == 1]
            if len(followed) != 1:
                return None
            pointers += followed
    return pointers
