"""Keeps training on its fused code after another size, such as an epoch's last batch, has been compiled.

Dynamo compiles a second size for all sizes, and that code, which is not fused, would then take the first size too.
"""

import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import private
from ..tensors import example_size


class FixedSizes:
    """The sizes of the inputs of each graph that was compiled for one size. Their names tell graphs apart."""

    def __init__(self) -> None:
        self._seen = defaultdict[tuple[str, ...], set[tuple[int, ...]]](set)
        self._first = weakref.WeakKeyDictionary[torch.UntypedStorage, set[torch.Size]]()

    def note_or_exclude(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        """Remember the graph's sizes if they are fixed. Otherwise, make its guards refuse those that were."""
        given = {node.name: node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")}
        tensors = {name: each for name, each in sorted(given.items()) if isinstance(each, torch.Tensor)}
        sizes, seen = [size for each in tensors.values() for size in each.shape], self._seen[tuple(tensors)]
        if all(isinstance(size, int) for size in sizes):
            seen.add(tuple(sizes))
            self.first_shapes(inputs)  # which remembers them
        elif None not in (now := tuple(map(example_size, sizes))) and not any(map(private.has_marked_range, inputs)):
            for old in (old for old in seen if old != now and len(old) == len(now)):
                # Asking for the value adds the guard.
                bool(functools.reduce(operator.or_, map(operator.ne, sizes, old)))

    def first_shapes(self, inputs: Sequence[Any]) -> set[torch.Size]:
        """Those of a block's inputs in its first call. Blocks that share a graph differ in their first parameter."""
        owner = next((each.untyped_storage() for each in inputs if type(each) is torch.nn.Parameter), None)
        if owner is None:
            return set()
        if owner not in self._first:
            self._first[owner] = {each.shape for each in inputs if isinstance(each, torch.Tensor)}
        return self._first[owner]
