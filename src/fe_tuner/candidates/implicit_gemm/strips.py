"""How the patch GEMM cuts an image into strips, and lays a patch out in shared memory."""

import functools
import itertools
from typing import NamedTuple

from ...ops.conv.axis import Axis, spatial_axes
from ...ops.conv.graph import Convolution

_PITCHES = (4, 8, 16, 32, 64)
_ALIGNED_ROWS = 8  # after which the swizzle repeats


def powers_of_two(total: int) -> list[tuple[int, int]]:
    """The start and the size of each of the runs that make up `total`."""
    sizes = [2**bit for bit in reversed(range(total.bit_length())) if total >> bit & 1]
    return list(zip(itertools.accumulate(sizes, initial=0), sizes))


class Strips(NamedTuple):
    """`kernels/gemm/patches.py` says what they are. Their lines and columns are those of one phase of a stride."""

    axes: tuple[Axis, ...]  # the width, the height and any depth
    planes: int
    pitch: int

    @property
    def is_flat(self) -> bool:
        """Whether the layer takes each pixel as it is, so that all are one column."""
        return self.planes == 1 and self.axes == (Axis(), _plain(self.axes[1].inputs))

    @property
    def wraps(self) -> bool:
        """Whether a line's last taps take the padding before the next line for that after their own."""
        return _period(self.axes[0]) <= self.pitch < self.axes[0].outputs + _reach(self.axes[0])

    @property
    def width(self) -> int:
        """In outputs."""
        return self.axes[0].outputs if self.wraps else self.pitch - _reach(self.axes[0])

    @property
    def across(self) -> int:
        return -(-self.axes[0].outputs // self.width)

    @property
    def period(self) -> int:
        """The lines from plane to plane."""
        return _period(self.axes[1])

    def boxes(self, rows: int) -> int:
        lines = (self.planes - 1) * self.period + self.axes[1].outputs
        return self.across * -(-lines * self.pitch // rows)


def ways_to_cut(graph: Convolution) -> list[Strips]:
    """Pitches that many layers share, and then one that takes whole lines. A lone axis is a height."""
    pixels, own = graph.product_sizes[0], [axis for axis in spatial_axes(graph)[::-1] if axis != Axis()]
    if all(axis == _plain(axis.inputs) for axis in own):
        own = [_plain(pixels)]
    axes = (*[Axis()] * (2 - len(own)), *own)
    whole, planes = _period(axes[0]), pixels // (axes[0].outputs * axes[1].outputs)
    pitches = [pitch for pitch in _PITCHES if _reach(axes[0]) < pitch < whole + pitch // 2]
    pitches += [whole] * (_reach(axes[0]) < whole <= _PITCHES[-1] and whole not in pitches)
    return [Strips(axes, planes, pitch) for pitch in pitches]


class Patch(NamedTuple):
    """How one slice of a patch lies in shared memory: phase after phase, in pixels."""

    offsets: tuple[int, ...]  # of each tap in a plane
    parts: tuple[tuple[int, ...], ...]  # each copy's start and size, its start in its phase, and that phase
    phases: int
    size: int
    spare: int  # past the last copy, where only outputs that are dropped reach


@functools.lru_cache(maxsize=256)
def patch_of(strips: Strips, rows: int) -> Patch:
    """That under a box of `rows` outputs."""
    across, down = ([divmod(tap * axis.dilation, axis.stride) for tap in range(axis.taps)] for axis in strips.axes[:2])
    taps = [((high, wide), line * strips.pitch, column) for line, high in down for column, wide in across]
    ends_midway = strips.wraps or rows % strips.pitch > 0
    starts, parts, size = {}, [], 0
    for phase in dict.fromkeys(phase for phase, _, _ in taps):
        pixels = rows + _aligned(max(line + column * ends_midway for own, line, column in taps if own == phase))
        parts += [(size + first, count, first, *phase) for first, count in powers_of_two(pixels)]
        starts[phase], size = size, size + pixels
    offsets = tuple(starts[phase] + line + column for phase, line, column in taps)
    return Patch(offsets, tuple(parts), len(starts), size, _aligned(max(0, max(offsets) + rows - size)))


def _plain(pixels: int) -> Axis:
    return Axis(pixels, 1, pixels)


def _reach(axis: Axis) -> int:
    return (axis.taps - 1) * axis.dilation // axis.stride


def _period(axis: Axis) -> int:
    """The room that an axis takes if the padding before it also serves as that after the one before."""
    spanned, filled = axis.outputs + _reach(axis), -(-(axis.padding + axis.inputs) // axis.stride)
    return max(axis.outputs, min(spanned, max(filled, spanned - axis.padding // axis.stride)))


def _aligned(pixels: int) -> int:
    return -(-pixels // _ALIGNED_ROWS) * _ALIGNED_ROWS
