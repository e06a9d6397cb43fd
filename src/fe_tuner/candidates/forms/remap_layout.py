"""How the blocks and threads of a kernel share a remap."""

import math
from typing import NamedTuple

from .remap import Remap

THREADS = 256
# Below these many elements, more threads help more than wide stores or large tiles do.
_FEW_FOR_VECTORS, _FEW_FOR_LARGE_TILES = 2**16, 2**21


class Layout(NamedTuple):
    """The target as a matrix, whose columns are its coordinates from `split` on."""

    split: int
    rows: int
    columns: int
    vector: int
    tile: int  # 0 if no transposition is needed

    @property
    def blocks(self) -> int:
        if self.tile:
            return -(-self.rows // self.tile) * -(-self.columns // self.tile)
        return -(-self.rows * self.columns // self.vector // THREADS)


def layout_of(step: Remap) -> Layout:
    sizes = [size for _, size in step.coordinates]
    split = step.source_fastest + 1
    columns, tile = math.prod(sizes[split:]), 0
    if step.width == 1 and columns >= 16 and sizes[split - 1] >= 3:
        tile = 64 if columns >= 64 and step.elements > _FEW_FOR_LARGE_TILES and not step.sums else 32
    else:
        split = max(0, len(sizes) - 1)
        while split and math.prod(sizes[split:]) * step.element_bytes % 16:
            split -= 1
        columns = math.prod(sizes[split:])
    wide = tile or (step.elements > _FEW_FOR_VECTORS and not step.sums)
    return Layout(
        split, math.prod(sizes[:split]), columns, math.gcd(16 // step.element_bytes, columns) if wide else 1, tile
    )
