"""Frees cuDNN's plans when Python ends, even where PyTorch's registries still hold them.

Otherwise the frontend reports each as leaked. `atexit` would be too early, since other handlers may still call a plan.
"""

import sys
import weakref
from typing import Any


class _Holders(weakref.WeakSet[Any]):
    def __del__(self) -> None:
        for holder in list(self):
            vars(holder).clear()


_holders = _Holders()
_this_module = sys.modules[__name__]  # at its end, Python empties only the modules that something still refers to


def empty_at_shutdown(holder: object) -> None:
    _holders.add(holder)
