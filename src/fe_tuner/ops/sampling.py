"""What the float64 references share: choosing a sample of outputs, and the error that rounding explains."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .graph import Graph
from .tensor import DTYPES, Tensor, is_fp8

Axis = np.ndarray[Any, Any]  # integer indices, on the host

# How many float64 values a reference may gather for its sample, and how many it may hold at once.
SAMPLE_ELEMENTS = 2**22
BLOCK_ELEMENTS = 2**24

# A right plan rounds its operands, a few partial sums and its result.
_ROUNDINGS = 6
_TF32_ROUNDING = 2.0**-11
# FFT and Winograd transforms lose a few digits of float32, however short the sum is.
_TRANSFORM_ROUNDINGS = 256


class Memory(Protocol):
    """The tensors of one graph, on the GPU or in NumPy. Indices are one array per dimension, broadcast together."""

    xp: Any

    def read(self, tensor: Tensor, *indices: Any) -> Any:
        """The elements as float64. An index that is out of range reads as zero, as padding does."""

    def write(self, tensor: Tensor, values: Any, *indices: Any) -> None: ...

    def randomize(self, tensor: Tensor, mean: float = 0.0, deviation: float = 1.0) -> None: ...

    def dropout_mask(self, dumping: Graph) -> Tensor:
        """Run a graph whose last output is cuDNN's dropout mask, on these inputs, and make that readable."""


def write_all(memory: Memory, tensor: Tensor, values: Any) -> None:
    """Write a whole small tensor from values on the host."""
    values = np.asarray(values, dtype=np.float64).reshape(tensor.shape)
    memory.write(tensor, memory.xp.asarray(values), *np.ix_(*whole(tensor.shape)))


def read_integers(memory: Memory, tensor: Tensor) -> Axis:
    return np.array(memory.read(tensor, *np.ix_(*whole(tensor.shape))).tolist(), dtype=np.int64)


def read_scale(memory: Memory, tensor: Tensor) -> float:
    return float(memory.read(tensor, np.arange(1))[0])


class Region(NamedTuple):
    """A part of one output: every combination of these indices, one array for each dimension."""

    name: str
    axes: list[Axis]


def split(indices: Axis, size: int) -> list[Axis]:
    """The groups of so many in which the indices lie, and their places within those."""
    return list(map(np.unique, np.divmod(indices, size)))


class Expected(NamedTuple):
    """A sample of one output. Each element may be off by `tolerance` times its `scale`."""

    tensor: Tensor
    indices: tuple[Any, ...]
    values: Any
    scale: Any
    tolerance: float
    is_checked: Any = None  # if given, false where the value overflows, or is not well inside a function's domain
    of_outputs: Callable[[Memory], dict[str, Any]] | None = None  # gives the fields that follow from other outputs

    @np.errstate(invalid="ignore")
    def error(self, memory: Memory) -> float:
        """The largest difference from the tensor's present contents, relative to the scale."""
        if self.of_outputs:
            return self._replace(**self.of_outputs(memory), of_outputs=None).error(memory)
        xp = memory.xp
        found = memory.read(self.tensor, *self.indices).reshape(self.values.shape)
        # Equal infinities are no error.
        errors = xp.where(found == self.values, 0.0, abs(found - self.values) / self.scale)
        return float((errors if self.is_checked is None else xp.where(self.is_checked, errors, 0.0)).max())

    def quantized(self, memory: Memory, scale: Tensor) -> "Expected":
        """The values as an FP8 output holds them: scaled, and saturated."""
        xp, factor, dtype = memory.xp, read_scale(memory, scale), DTYPES[self.tensor.dtype]
        values = xp.minimum(xp.maximum(self.values * factor, -dtype.largest), dtype.largest)
        return self._replace(values=values, scale=self.scale * factor + dtype.smallest_normal)


def tolerance(dtype: str, terms: int, tf32: bool = False) -> float:
    """The relative error allowed to a float32 sum of `terms` products of `dtype` values."""
    rounding = _TF32_ROUNDING if tf32 and dtype == "float32" else DTYPES[dtype].rounding
    return _ROUNDINGS * rounding + DTYPES["float32"].rounding * (_TRANSFORM_ROUNDINGS + 4 * math.sqrt(terms))


def expected_sums(tensor: Tensor, indices: tuple[Any, ...], sums: Any, squares: Any, allowed: float) -> Expected:
    """The sums, with a scale that follows the size of their terms, since a sum may cancel to nothing."""
    spread = squares**0.5
    # Transforms share their error among all outputs, hence the mean.
    floor = float(spread.mean()) + (0 if is_fp8(tensor.dtype) else DTYPES[tensor.dtype].smallest_normal)
    return Expected(tensor, indices, sums, abs(sums) + (spread + floor) * 0.5, allowed)


def mesh(*groups: Sequence[Axis]) -> list[list[Axis]]:
    """Give every axis a dimension of its own, as `numpy.ix_` does, and keep the grouping."""
    opened = iter(np.ix_(*itertools.chain(*groups)))
    return [[next(opened) for _ in group] for group in groups]


def whole(sizes: Sequence[int]) -> list[Axis]:
    return [np.arange(size) for size in sizes]


def count(axes: Sequence[Axis]) -> int:
    return math.prod(len(axis) for axis in axes)


def sample(sizes: Sequence[int], most: int, borders: Sequence[Sequence[int]] = ()) -> list[Axis]:
    """Indices along each axis, about `most` in combination.

    Both ends, the given borders and one more index are always kept. The rest are spread at random.
    """
    kept = [{0, size - 1, *extra} for size, extra in itertools.zip_longest(sizes, borders, fillvalue=())]  # type: ignore[operator]
    least = [min(size, len(keep) + 1) for size, keep in zip(sizes, kept)]
    counts = list(sizes)
    while math.prod(counts) > most and counts != least:
        axis = max(range(len(counts)), key=lambda i: counts[i] / least[i])
        counts[axis] = max(least[axis], counts[axis] * 3 // 4)
    random = np.random.default_rng(0)
    return [_spread(size, wanted, keep, random) for size, wanted, keep in zip(sizes, counts, kept)]


def _spread(size: int, wanted: int, keep: set[int], random: np.random.Generator) -> Axis:
    if wanted == size:
        return np.arange(size)
    fixed = np.array(sorted(keep))
    drawn = random.choice(size, wanted, replace=False)
    return np.sort(np.concatenate([fixed, drawn[~np.isin(drawn, fixed)][: wanted - len(fixed)]]))


def blocks(axes: Sequence[Axis], most: int) -> Iterator[list[Axis]]:
    """Cut the combinations of some axes into blocks of at most `most`."""
    pieces = []
    for axis in reversed(axes):
        length = max(1, min(len(axis), most))
        most //= length
        pieces.append([axis[start : start + length] for start in range(0, len(axis), length)])
    return (list(block) for block in itertools.product(*reversed(pieces)))


Factor = Callable[[Axis, list[Axis], list[Axis]], Any]


def grouped_product(
    groups: Axis, rows: list[Axis], inner: list[Axis], columns: list[Axis], left: Factor, right: Factor
) -> tuple[Any, Any]:
    """Sum left(group, rows, inner) * right(group, inner, columns) over `inner`. Also sums the terms' squares."""
    sums: Any = 0.0
    squares: Any = 0.0
    for block in blocks(inner, BLOCK_ELEMENTS // (len(groups) * max(count(rows), count(columns)))):
        [group], first, second = mesh([groups], rows, block)
        a = left(group, first, second).reshape(len(groups), count(rows), count(block))
        [group], first, second = mesh([groups], block, columns)
        b = right(group, first, second).reshape(len(groups), count(block), count(columns))
        sums, squares = sums + a @ b, squares + (a * a) @ (b * b)
    return sums, squares
