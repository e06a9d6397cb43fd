"""How the depthwise kernels divide a channels-last graph among their threads."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...ops.conv.graph import Convolution
from .strips import Strips, is_large

FILLING_THREADS = 2**17  # they fill a large GPU once
_MOST_CANDIDATES = 12
_MOST_INPUTS, _MOST_PRODUCTS = 96, 256  # of one row for a strip; more would spill, or take seconds to compile
_MOST_VALUES = 208  # inputs and sums that a thread's registers hold
_MOST_THREADS = 2**31 - 2**10
_FEW_TAPS = 9  # which a thread can afford to gather from a filter with its taps last

# Channels for each thread, the longest strip, and the most lanes. Long strips of two or four channels are the fastest,
# since eight leave too few threads on an SM. Tilings that differ only in their lanes share a compilation.
_FOR_SMALL = ((2, 8, 16), (2, 4, 16), (1, 4, 32), (4, 8, 8), (2, 2, 16), (1, 2, 32), (4, 4, 8), (1, 8, 16))
_FOR_LARGE = ((2, 16, 32), (4, 16, 16), (2, 16, 16), (4, 16, 8), (2, 8, 32), (4, 8, 16))
_LAST_RESORT = (1, 1, 32)


class Tiling(NamedTuple):
    width: int  # channels for each thread
    length: int  # of a strip
    lanes: int  # threads that lie side by side along the channels
    turns: int = 1  # strips for each thread of a weight gradient
    turned_filter: bool = False  # whether a copy first puts the filter's channels last, so that it loads as vectors


def _fits(strips: Strips) -> bool:
    if max(strips.length, strips.axes[-1].taps) > _MOST_INPUTS or strips.strips * strips.vectors >= _MOST_THREADS:
        return False
    inputs = len(strips.columns)
    is_small = inputs <= _MOST_INPUTS and len(strips.products) <= _MOST_PRODUCTS
    return is_small and (inputs + strips.length) * strips.width <= _MOST_VALUES


def _evened(graph: Convolution, shapes: Iterable[tuple[int, int, int]]) -> Iterator[tuple[Strips, Tiling]]:
    for width, length, most_lanes in shapes:
        if _fits(strips := Strips(graph, width, length).evened()):
            lanes = next(count for count in range(most_lanes, 0, -1) if strips.vectors % count == 0)
            # A few lanes would each read a part of a sector. Then all of a pixel's channels lie side by side.
            lanes = lanes if 2 * lanes > most_lanes else strips.vectors
            yield strips, Tiling(strips.width, strips.length, lanes)


def tilings(graph: Convolution, constant_weights: bool = False) -> list[Tiling]:
    """Those that fit, with the most promising first."""
    shapes = list(_evened(graph, _FOR_LARGE if is_large(graph) else _FOR_SMALL))
    shapes = shapes or list(_evened(graph, (*_FOR_SMALL, _LAST_RESORT)))
    if graph.op == "conv_wgrad":
        found = [
            tiling._replace(turns=min(strips.strips, -(-strips.strips * strips.threads_in_part // threads)))
            for threads in (FILLING_THREADS // 2, FILLING_THREADS if is_large(graph) else FILLING_THREADS // 8)
            for strips, tiling in shapes
        ]
    else:
        taps = math.prod(graph.filter_shape[2:])
        best = constant_weights or (is_large(graph) and taps > _FEW_TAPS)
        # For a small image, a launch that turns the filter costs more than it saves.
        ways = (best, not best) if is_large(graph) and not constant_weights else (best,)
        found = [tiling._replace(turned_filter=way and taps > 1) for way in ways for _, tiling in shapes]
    return list(dict.fromkeys(found))[:_MOST_CANDIDATES]
