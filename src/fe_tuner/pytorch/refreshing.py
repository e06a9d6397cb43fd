"""The public function `refresh`."""

import sys
from typing import Any

from .models import model_of


def refresh(model: Any) -> None:
    """Fold the model's constant weights again, in place, after a change that PyTorch does not count.

    An edit through `.data` is one, such as the merging of a LoRA. With live weights, this does nothing.
    """
    module = model_of(model).module
    if folded := sys.modules.get(f"{__package__}.compile.folded"):  # or else nothing has been compiled
        folded.fold_again([*module.parameters(), *module.buffers()])
