"""The CUDA graphs that a region keeps, and when it is worth making another."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable

from .capture import BackwardCapture, Capture

Key = tuple[Hashable, ...]  # all that a graph depends on, starting with the sizes

_MOST_KEYS, _MOST_COUNTED = 128, 1024
_REPEATS = 3  # the call that is captured, of those with the same key
_REPLAYS_FOR_A_CAPTURE = 10  # which save about as long as it takes
_UNPAID_FOR_A_REPEAT = 8  # so many captures that no replays have paid for make the next wait for one more call

_clock = itertools.count()  # every replay moves it on


def replays(call: Callable[[], object]) -> bool:
    """Make the call, and tell whether any region was replayed meanwhile."""
    before = next(_clock)
    call()
    return next(_clock) > before + 1


class Captures:
    """A key has several if its forward pass runs again before the backward pass, each in another arena."""

    def __init__(self) -> None:
        self.by_key: dict[Key, tuple[Capture, ...]] = {}
        self._misses: Counter[Hashable] = Counter()
        self._debt = 0

    def count_replay(self, capture: Capture | BackwardCapture) -> None:
        capture.used_at, self._debt = next(_clock), max(0, self._debt - 1)

    def is_due(self, key: Key) -> bool:
        """Count a call that found no graph, and tell whether it should make one."""
        if len(self._misses) >= _MOST_COUNTED:
            self._misses.clear()
        # A thread must have run the code itself, since PyTorch sets cuBLAS and cuDNN up for each.
        self._misses[own := (key, threading.get_ident())] += 1
        return self._misses[own] >= _REPEATS + self._debt // (_REPLAYS_FOR_A_CAPTURE * _UNPAID_FOR_A_REPEAT)

    def add(self, key: Key, capture: Capture) -> None:
        self._misses.pop((key, threading.get_ident()), None)
        self._debt += _REPLAYS_FOR_A_CAPTURE
        living = {own: tuple(each for each in found if each.holds) for own, found in list(self.by_key.items())}
        kept = [(own, found) for own, found in living.items() if found and own != key]
        kept.sort(key=lambda pair: -max(each.used_at for each in pair[1]))
        self.by_key = dict(kept[: _MOST_KEYS - 1]) | {key: (*living.get(key, ()), capture)}

    def drop(self, sizes: Hashable) -> None:
        self.by_key = {key: found for key, found in list(self.by_key.items()) if key[0] != sizes}

    def sizes(self) -> set[Hashable]:
        return {key[0] for key in list(self.by_key)}
