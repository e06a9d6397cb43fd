"""How the blocks of a norm share its tensor, and which ways are worth timing."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...hardware import Gpu
from ...ops.norm.graph import MOST_LANES, Norm

_MOST_UNITS = 2048  # whose sums fit a block's shared memory
_MOST_TURNS = 256  # rows for a thread, whose float32 sums must keep their digits
_FEW_SUMS = 1024  # that each block of the last kernel can afford to merge for itself
_MOST_CANDIDATES = 12
BLOCKS_OF_ONE_PASS = (4, 2, 8, 16, 32)  # for each SM, where nothing is added up


class Tiling(NamedTuple):
    """The tensor as `samples` matrices of `rows` x `width`. Channels last, a row is a pixel. Else a matrix is a group.

    A block takes `lanes` vectors of whole groups, in one of `parts` runs of rows.
    """

    samples: int
    rows: int
    width: int
    group_width: int
    vector: int
    lanes: int
    threads: int
    parts: int

    @property
    def unit(self) -> int:
        return math.gcd(self.vector, self.group_width)

    @property
    def blocks(self) -> int:
        return self.samples * self.width // (self.lanes * self.vector) * self.parts

    @property
    def turns(self) -> int:
        return -(-self.rows // (self.parts * (self.threads // self.lanes)))

    @property
    def merged(self) -> bool:
        """Whether a kernel of its own merges the parts."""
        return self.parts > 1 and self.parts * self.lanes * self.vector // self.group_width > _FEW_SUMS

    def estimated_us(self, itemsize: int, sm_count: int) -> float:
        """A rough time, which only orders the candidates."""
        kernels = 1 if self.parts == 1 else 2 + self.merged
        run_bytes = self.lanes * self.vector * itemsize
        waste = 1.0 if self.lanes * self.vector == self.width else max(1.0, 32 / run_bytes) * (1 + 16 / run_bytes)
        on_an_sm = -(-self.blocks // sm_count)
        moving = on_an_sm * self.rows / self.parts * run_bytes * waste * 3 / 30_000
        waiting = -(-on_an_sm * self.threads // 1536) * (0.8 + -(-self.turns // 4) * 0.9)
        merging = (self.parts - 1) * self.samples * self.width / self.group_width / 50_000
        return 1.2 * kernels + math.hypot(moving, waiting) + merging


def _block_shapes(graph: Norm) -> Iterator[Tiling]:
    """Tilings with one part: a few widths of whole groups, with each number of threads."""
    batch, channels = graph.samples, graph.x[1]
    if graph.layout == "nchw":
        vector = graph.widest_vector(graph.pixels)
        matrices = [(graph.product_sizes[0], graph.group_channels * graph.pixels // vector, vector, vector, vector)]
    else:
        vectors = dict.fromkeys(map(graph.widest_vector, (channels, graph.group_channels)))
        matrices = [(batch, graph.pixels, channels, graph.group_channels, vector) for vector in vectors]
    for matrix in matrices:
        width, group_width, vector = matrix[2:]
        least = math.lcm(group_width, vector) // vector
        fitting = [lanes for lanes in range(least, MOST_LANES + 1, least) if width // vector % lanes == 0]
        shapes = [Tiling(*matrix, lanes, threads, 1) for lanes in fitting for threads in (256, 512, MOST_LANES)]
        shapes = [each for each in shapes if each.lanes <= each.threads <= _MOST_UNITS * each.unit // vector]
        if shapes:
            yield from shapes
            return


def _of_one_pass(graph: Norm, gpu: Gpu) -> list[Tiling]:
    """Small blocks that read whole lines and leave few threads idle."""

    def merit(each: Tiling) -> tuple[float, ...]:
        used = each.threads // each.lanes * each.lanes / each.threads
        return min(each.lanes * each.vector * graph.result.itemsize, 128), -each.threads, round(used, 1), each.lanes

    whole = max(_block_shapes(graph), key=merit)
    parts = (max(1, min(gpu.sm_count * n // whole.blocks, whole.turns // 4)) for n in BLOCKS_OF_ONE_PASS)
    return [whole._replace(parts=each) for each in dict.fromkeys(parts)]


def tilings(graph: Norm, gpu: Gpu) -> list[Tiling]:
    """The most promising first, with the best of each number of kernels among the first few."""
    if graph.given_stats:
        return _of_one_pass(graph, gpu)
    found = []
    for whole in _block_shapes(graph):
        fewest = -(-whole.turns // _MOST_TURNS)
        wanted = (gpu.sm_count * on_an_sm // (whole.threads * whole.blocks) for on_an_sm in (0, 512, 1024, 2048, 8192))
        found += [whole._replace(parts=max(fewest, min(parts, whole.turns // 2))) for parts in wanted]
    itemsize = graph.result.itemsize
    ranked = sorted(dict.fromkeys(found), key=lambda tiling: tiling.estimated_us(itemsize, gpu.sm_count))
    leaders = {(tiling.parts == 1, tiling.merged): tiling for tiling in reversed(ranked[: 4 * _MOST_CANDIDATES])}
    return list(dict.fromkeys([ranked[0], *leaders.values(), *ranked]))[:_MOST_CANDIDATES]
