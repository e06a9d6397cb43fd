"""The tilings of the kernel that multiplies by Hopper's warpgroups, and what each should cost."""

import itertools
import math
from collections.abc import Iterator

from ...hardware import Gpu
from ...ops.conv.graph import Convolution
from .tiling import Box, Launch, Tiling, axes_of, best_box, memory_us

_MOST_PRODUCTS, _MOST_COPIES = 220, 40  # for one thread in one chunk, which is unrolled
_MOST_REGISTERS = 255  # for a thread
_FEWEST_FILTERS, _FEWEST_CHANNELS = 24, 16


def launches(graph: Convolution, gpu: Gpu) -> list[Launch]:
    """The tilings that fit the GPU, the cheapest first."""
    if gpu.capability != "9.0" or graph.filters < _FEWEST_FILTERS or graph.channels < _FEWEST_CHANNELS:
        return []
    axes = axes_of(graph)
    found = (_launch(graph, gpu, tiling, best_box(axes, tiling.rows)) for tiling in dict.fromkeys(_tilings(graph)))
    return sorted(filter(None, found), key=lambda launch: (launch.estimated_us, launch.tiling))


def _tilings(graph: Convolution) -> Iterator[Tiling]:
    tiles, is_pointwise = graph.filters // 8, math.prod(graph.filter_shape[2:]) == 1
    widths = {-(-tiles // -(-tiles // most)) for most in (4, 8, 12, 16, 24, 32)}
    for column_tiles, row_tiles, pieces in itertools.product(sorted(widths), (1, 2, 4), (2, 4, 8)):
        chunks = -(-graph.channels // (8 * pieces))
        is_wasteful = pieces > 2 and 6 * chunks * pieces > graph.channels
        if row_tiles * column_tiles > 32 or is_wasteful or (is_pointwise and pieces == 2 and chunks > 3):
            continue
        for stages in {min(chunks, most) for most in (2, 3)}:
            for row_warps, teams in ((4, 1), (8, 1), (4, 2), (4, 3), (4, 4)):
                yield Tiling(row_warps, row_tiles, 1, column_tiles, 1, 1, pieces, stages, teams)


def steps_at_once(tiling: Tiling) -> int:
    """Narrow products end sooner than their rows are loaded, so several go together."""
    return 4 // tiling.row_tiles if tiling.column_tiles <= 8 else 1


def _launch(graph: Convolution, gpu: Gpu, tiling: Tiling, box: Box) -> Launch | None:
    _, row_tiles, _, column_tiles, _, _, pieces, stages, teams = tiling
    taps, threads, tiles = math.prod(graph.filter_shape[2:]), 32 * tiling.warps, row_tiles * column_tiles
    chunks, steps = -(-graph.channels // (8 * pieces)), taps * pieces // 2
    patch_copies, filter_copies = box.patch * pieces, tiling.columns * taps * pieces
    filter_bytes = 16 * filter_copies * (chunks if teams > 1 else stages)
    shared_bytes = filter_bytes + teams * stages * 16 * box.patch * (pieces | 1)
    registers = 34 + 8 * row_tiles * steps_at_once(tiling) + tiles * (4 + 2 * graph.epilogue.count("element"))
    registers += (2 * (teams > 1) + (chunks > 1)) * patch_copies // threads  # addresses are kept from copy to copy
    room = gpu.resident_blocks(shared_bytes, -(-registers // 8) * 8 * threads * teams)
    resident = min(room, 1 if teams > 1 else 8)
    copies = patch_copies + filter_copies * (teams == 1)
    too_long = steps * row_tiles > _MOST_PRODUCTS or copies > _MOST_COPIES * threads
    filter_sets = -(-graph.filters // tiling.columns) * graph.groups
    blocks = box.number * filter_sets if teams == 1 else gpu.sm_count // filter_sets * filter_sets
    too_few = not blocks or box.number * filter_sets < teams * blocks
    if not resident or too_long or too_few or registers > _MOST_REGISTERS:
        return None

    # In an SM's cycles: what a box asks of the tensor cores, of copying and of writing, and how long it takes however
    # idle the SM is. The factors were fitted to 1,000 times on an H200, and brought to the scale of tiling.py's.
    busy = 0.64 * chunks * steps * row_tiles * tiling.warps * (column_tiles + 7.7)
    busy += 0.17 * chunks * copies * (1 + 5.5 / pieces)
    busy += 7.9 * tiles * tiling.warps * (1 + 6.5 / math.gcd(column_tiles, 4))
    alone = 780 + 405 * chunks / max(1, stages - 1) + 0.7 * busy
    on_an_sm = -(-box.number * filter_sets // min(blocks, gpu.sm_count))
    cycles = math.hypot(on_an_sm * busy, -(-on_an_sm // (resident * teams)) * alone)
    cycles += 1.2 * chunks * filter_copies * (teams > 1)
    time_us = 1.4 + math.hypot(cycles / 1750, 0.6 * memory_us(graph))
    return Launch(tiling, box, blocks, shared_bytes, min(resident, on_an_sm), time_us)


def product_constants(dtype: str, tiling: Tiling) -> dict[str, object]:
    """What warpgroups.cuh needs. The instruction names each of its registers, so it is spelt for one width."""
    count, kind = 4 * tiling.column_tiles, "bf16" if dtype == "bfloat16" else "f16"
    registers = [f"%{number}" for number in range(count + 5)]
    operands = f"{{{', '.join(registers[:count])}}}, {{{', '.join(registers[count:-1])}}}, {registers[-1]}, 1, 1, 1, 0"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {operands};"
    sums = ", ".join(f'"+f"(sums[{number // 4}][{number % 4}])' for number in range(count))
    return {"WARPGROUP_PRODUCT": f'"{instruction}"', "ALL_SUMS": sums, "AT_ONCE": steps_at_once(tiling)}
