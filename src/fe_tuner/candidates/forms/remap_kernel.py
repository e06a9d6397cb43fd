"""Sets up the kernel for some remaps. They share one launch, since a launch costs as much as a small copy."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...ops.kernel import Kernel
from ...ops.product import Product
from ...ops.tensor import packed
from ...ops.triton_kernel import Constant, Wide, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
from .remap import Remap
from .remap_layout import THREADS, Layout, layout_of
from .remap_lines import COLUMN, ROW, TERM, Line, Lines, constant_and_terms, lines_of

_MOST_LOADS = 32  # of a sum's terms, that a thread has in flight
_MANY_LOADS = 2**20  # of single values, from which on their index arithmetic bounds a kernel


class _Numbers:
    """The kernel's sizes. The methods add to them, and return the constants that name their places."""

    def __init__(self, integer: type[int]) -> None:
        self.integer = integer
        self.values: list[int] = []

    def add(self, number: int) -> int:
        # A factor may overflow where its line does not, since both wrap round.
        self.values.append(Wide(number) if self.integer is Wide else (number + 2**31) % 2**32 - 2**31)
        return len(self.values) - 1

    def add_divisor(self, number: int) -> int:
        self.values += divisor(number, self.integer)
        return len(self.values) - 3

    def add_lines(self, lines: Lines) -> tuple[Any, ...]:
        places = {variable: place for place, variable in enumerate((ROW, COLUMN, TERM, *lines.quotients))}
        axes = {variable: {variable} for variable in (ROW, COLUMN, TERM)}
        for variable, (line, _) in lines.quotients.items():
            axes[variable] = {axis for each in constant_and_terms(line)[1] for axis in axes[each]}

        def added(line: Line) -> tuple[Any, ...]:
            constant, terms = constant_and_terms(line)
            groups: dict[tuple[int, ...], list[tuple[int, int]]] = {}
            for variable, factor in sorted(terms.items()):
                groups.setdefault(tuple(sorted(axes[variable])), []).append((places[variable], self.add(factor)))
            return self.add(constant), *(groups[key] for key in sorted(groups, key=lambda key: (len(key), key)))

        return (
            [(added(line), self.add_divisor(by)) for line, by in lines.quotients.values()],
            [(added(line), self.add(bound)) for line, bound in lines.bounds],
            added(lines.offset),
        )

    def add_step(self, step: Remap, layout: Layout) -> tuple[Any, ...]:
        """The kernel's STEP."""
        sizes, run, terms = self.add(layout.rows), step.run if layout.tile else 1, None
        self.add_divisor(layout.columns // layout.vector)
        self.add_divisor(-(-layout.columns // (layout.tile or layout.columns)))
        if step.sums:
            terms = _terms(step), min(power_of_two(_terms(step)), _MOST_LOADS // max(1, layout.tile**2 // THREADS))
        lines = self.add_lines(lines_of(step, layout.split))
        return lines, terms, sizes, step.width, layout.vector, layout.tile, run, THREADS


def _terms(step: Remap) -> int:
    return math.prod(size for _, size in step.sums)


def _is_bound_by_indices(step: Remap, layout: Layout) -> bool:
    """Whether compiling its sizes in is worth a compilation for each size."""
    loaded_bytes = step.element_bytes * (step.run if layout.tile else 1)
    return loaded_bytes < 8 and step.elements * _terms(step) >= _MANY_LOADS


def _channel_arguments(graph: Product, vector: int, integer: type[int]) -> dict[str, Any]:
    result, axis = graph.result, graph.channel_axis
    sample, stride, channels = result.strides[0], result.strides[axis], result.shape[axis]
    if stride == 1 and channels % vector == 0:
        holds, sizes = "channels", (sample // vector, 1, channels // vector)
    elif stride % vector == 0:
        holds, sizes = "one channel", (sample // vector, stride // vector, channels)
    else:
        holds, sizes = "anything", (sample, stride, channels)
    return {"divisors": tuple(divisor(size, integer) for size in sizes), "IN_A_VECTOR": Constant(holds)}


def remap_kernel(steps: Sequence[Remap], weights_only: bool = False, epilogue_of: Product | None = None) -> Kernel:
    """One kernel for independent remaps. With `epilogue_of`, it applies that graph's epilogue to its only target."""
    layouts = list(map(layout_of, steps))
    numbers = _Numbers(integer_for(*(step.width * max(step.elements, step.source_elements) for step in steps)))
    starts = list(itertools.accumulate((layout.blocks for layout in layouts), initial=0))
    numbers.values += starts
    constants = list(map(numbers.add_step, steps, layouts))
    is_compiled_in = any(map(_is_bound_by_indices, steps, layouts))
    sizes = {
        "numbers": Constant(numbers.values) if is_compiled_in else tuple(numbers.values),
        "INDEX_BITS": Constant(64 if numbers.integer is Wide else 32),
        "COMPILED_IN": Constant(is_compiled_in),
    }
    pairs = tuple(tuple(packed(name, (1,), step.dtype) for name in (step.source, step.target)) for step in steps)
    arguments: dict[str, Any]
    if epilogue_of:
        [step], [layout] = steps, layouts
        name, arguments = "epilogue", {"source": pairs[0][0], "tensors": epilogue_of.operands + epilogue_of.outputs}
        arguments |= sizes | _channel_arguments(epilogue_of, layout.vector * step.width, numbers.integer)
        arguments |= {"STEP": Constant(constants[0]), **epilogue_constants(epilogue_of.epilogue)}
    else:
        name, arguments = "rearrange", {"tensors": pairs, **sizes, "STEPS": Constant(constants)}
    return triton_kernel(f"remap:{name}", starts[-1], arguments, warps=THREADS // 32, weights_only=weights_only)
