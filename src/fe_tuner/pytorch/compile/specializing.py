"""Gives training fused code for the sizes that last, where Dynamo has compiled for all sizes and nothing is fused.

Dynamo does that once a function has met a second size, even if only because another block shares the function.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...errors import first_line
from .. import private
from ..aten import has_symbolic_sizes
from ..switches import has_saved_tensor_hooks, is_capturing
from .prepare import CONVOLUTIONS, all_nodes, example, trains
from .retracing import Backend, Compiled, can_be_retraced, retraced
from .session import Session

# A size is frequent once it has had this many of that many calls. Timing would make one run differ from the next.
REPEATS, _AMONG = 1000, 12_000
_MOST_SIZES = 16

Sizes = tuple[int, ...]  # the values of a graph's symbols, which Dynamo passes as arguments


def specialized(module: fx.GraphModule, inputs: Sequence[Any], session: Session, backend: Backend) -> Compiled:
    """Compile a graph with `backend`, and one of training again for each size that turns out to last."""
    results = [example(node) for node in all_nodes(module) if node.target in CONVOLUTIONS]
    if not (has_symbolic_sizes(results) and trains(module) and _can_be_specialized(module, inputs)):
        return backend(module, inputs)
    original = copy.deepcopy(module)
    return _BySize(backend(module, inputs), original, session, backend)


def _can_be_specialized(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    if not private.compiler().dynamo_config.assume_static_by_default:  # dynamic=True
        return False
    # DDP's buckets are compiled on fake tensors, and no guard checks the strides that one hands to the next.
    if any(isinstance(each, private.dynamo().FakeTensor) for each in inputs):
        return False
    # A float that varies comes in as a tensor, and a second trace would take its value for data.
    return can_be_retraced(module) and not any(node.target == "item" and node.users for node in all_nodes(module))


class _BySize:
    """Runs a graph on its code for all sizes, but for a block's first size and those that are repeated often."""

    def __init__(self, general: Compiled, original: fx.GraphModule, session: Session, backend: Backend) -> None:
        self._general, self._original, self._session, self._backend = general, original, session, backend
        self._own: dict[Sizes, Compiled] = {}
        self._calls, self._numbers = Counter[Sizes](), itertools.count()
        given = list(enumerate(map(example, original.graph.find_nodes(op="placeholder"))))
        self._symbols = [place for place, each in given if isinstance(each, torch.SymInt)]
        self._varying = [place for place, each in given if torch.is_tensor(each) and has_symbolic_sizes([each])]

    def __call__(self, *inputs: Any) -> Any:
        sizes, first = tuple(inputs[place] for place in self._symbols), self._session.fixed_sizes.first_shapes(inputs)
        varying = [inputs[place] for place in self._varying]
        if (first and all(each.shape in first for each in varying)) or self._is_frequent(sizes):
            try:
                with private.unmarked(varying):  # marks would win over dynamic=False
                    return self._code_for(sizes)(*inputs)
            except (private.retracing().CompileError, private.retracing().LimitError) as error:
                reason = first_line(getattr(error, "inner_exception", error))
                self._session.note(f"training at the sizes {list(sizes)}", reason)
                self._own[sizes] = self._general
        return self._general(*inputs)

    def _is_frequent(self, sizes: Sizes) -> bool:
        # A checkpoint's second pass must run the code that its first did, since it stands in for what that saved.
        if has_saved_tensor_hooks():
            return False
        if not next(self._numbers) % _AMONG:
            self._calls.clear()
        self._calls[sizes] += 1
        return sizes in self._own or self._calls[sizes] > REPEATS

    def _code_for(self, sizes: Sizes) -> Compiled:
        """It is compiled at its first call, and is the same ever after."""
        if sizes not in self._own and len(self._own) < _MOST_SIZES:
            may_compile = private.stance() == "default" and not is_capturing()
            own = may_compile and retraced(self._original, self._backend, dynamic=False, fullgraph=True)
            self._own[sizes] = own or self._general
        return self._own.get(sizes, self._general)
