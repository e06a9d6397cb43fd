"""The boxes of outputs that a block takes, as boxes.cuh has them."""

import functools
import itertools
import math
from typing import NamedTuple

from ...ops.conv.axis import Axis

_AXES = ("BATCH_AXIS", "DEPTH_AXIS", "HEIGHT_AXIS", "WIDTH_AXIS")

Axes = tuple[Axis, ...]  # batch, depth, height and width


class Box(NamedTuple):
    sizes: tuple[int, ...]
    number: int  # of boxes that cover the result
    patch: int  # pixels of the image under one


@functools.lru_cache(maxsize=256)
def best_box(axes: Axes, rows: int, narrowest: int = 8) -> Box:
    """The box of at most `rows` outputs that wastes the least, in empty rows and in pixels that are copied twice."""
    boxes, widths = [], [rows, *(width for width in (64, 32, 16, 8) if width >= narrowest)]
    for longest in itertools.product(widths, (rows, 8, 4), (rows,), (rows,)):
        sizes: list[int] = []
        for axis, most in zip(reversed(axes), longest):
            sizes.insert(0, axis.evened(min(most, rows // math.prod(sizes))))
        number = math.prod(-(-axis.outputs // size) for axis, size in zip(axes, sizes))
        boxes.append(Box(tuple(sizes), number, math.prod(map(Axis.patch, axes, sizes))))
    return min(boxes, key=lambda box: box.number * (2 * rows + box.patch))


def axis_constants(axes: Axes, box: Box) -> dict[str, object]:
    """What boxes.cuh needs."""
    return {name: ", ".join(map(str, (*axis, size))) for name, axis, size in zip(_AXES, axes, box.sizes)}
