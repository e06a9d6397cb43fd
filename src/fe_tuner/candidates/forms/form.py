"""An equivalent form: another graph, and the data movement round it, that together give the same result."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from ...ops import Graph
from ...ops.kernel import Kernel
from ...ops.product import Product
from ...program import Choice, CudnnStep, Program
from .remap import Axes, Remap, Side, is_view, remap
from .remap_kernel import remap_kernel

# Rough proportions of a recent GPU, in bytes moved. They only choose which forms are timed first.
_LAUNCH_BYTES = 5_000_000
_MULTIPLIES_PER_BYTE = 100


class Finish(Protocol):
    """A last step that is more than a remap."""

    def kernel(self) -> Kernel: ...


class Form(NamedTuple):
    choices: tuple[Choice, ...]
    inner: Graph
    operands: tuple[str, ...]  # the buffer behind each input and output of `inner`
    before: tuple[Remap, ...]
    after: tuple[Remap, ...]
    spreads_nonfinite: bool = False
    finish: Finish | None = None
    epilogue_of: Product | None = None  # the graph whose epilogue `after` also applies
    merged_groups: int = 1

    @property
    def temporaries(self) -> dict[str, int]:
        tensors = self.inner.inputs + self.inner.outputs
        return {name: tensor.nbytes for name, tensor in zip(self.operands, tensors) if name.endswith("'")}

    def program(self, constant_weights: bool) -> Program:
        """The form as a Program, with engine 0 until `Program.with_plan` sets one."""
        once = [step for step in self.before if constant_weights and step.source == "w"]
        always = [step for step in self.before if step not in once]
        steps = (
            remap_kernel(once, weights_only=True) if once else None,
            remap_kernel(always) if always else None,
            CudnnStep(0, (), self.inner, self.operands),
            remap_kernel(self.after, epilogue_of=self.epilogue_of) if self.after else None,
            self.finish.kernel() if self.finish else None,
        )
        program = Program(tuple(filter(None, steps)), tuple(self.temporaries.items()), self.choices)
        return program._replace(spreads_nonfinite=self.spreads_nonfinite, merged_groups=self.merged_groups)


def connect(choices: Sequence[Choice], inner: Graph, pairs: Sequence[tuple[Side, Side] | None], axes: Axes) -> Form:
    """The form that runs `inner`, with a copy for each of its tensors that is not a view of the original's.

    `pairs` has both sides of each input and output of `inner`, or None for an output with no counterpart.
    """
    operands, before, after = [], [], []
    for position, (tensor, pair) in enumerate(zip(inner.inputs + inner.outputs, pairs, strict=True)):
        if pair and is_view(*pair, axes):
            operands.append(pair[0].tensor.name)
            continue
        operands.append(f"{tensor.name}'")
        if pair:
            outer, temporary = pair[0], pair[1]._replace(tensor=pair[1].tensor._replace(name=operands[-1]))
            if position < len(inner.inputs):
                before.append(remap(outer, temporary, axes))
            else:
                after.append(remap(temporary, outer, axes))
    return Form(tuple(choices), inner, tuple(operands), tuple(before), tuple(after))


def estimated_cost(form: Form) -> float:
    """A rough time for the form, as a number of bytes moved."""
    copies = sum((step.elements + step.source_elements) * step.element_bytes for step in form.before + form.after)
    moved = sum(tensor.nbytes for tensor in form.inner.inputs + form.inner.outputs)
    multiplies = 0.0
    if shape := getattr(form.inner, "filter_shape", None):  # tensor cores work on whole tiles of channels
        places = math.prod(form.inner.response_shape) // shape[0]  # type: ignore[attr-defined]
        multiplies = places * math.prod(shape[2:]) * -(-shape[0] // 64) * 64 * -(-shape[1] // 32) * 32
    arithmetic = multiplies * form.inner.inputs[0].itemsize / 2 / _MULTIPLIES_PER_BYTE
    return copies + math.hypot(moved, arithmetic) + _LAUNCH_BYTES * (bool(form.before) + bool(form.after))


def most_promising(forms: Iterable[Form], count: int) -> list[Form]:
    return sorted(forms, key=estimated_cost)[:count]
