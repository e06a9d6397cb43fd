"""How our attention kernels divide a graph among blocks and warps, and what each way should cost."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ...hardware import Gpu
from ...ops.attention.spec import AttentionSpec
from ...ops.limits import bytes_moved
from ...program import Choice

Pass = Literal["forward", "query_gradient", "key_gradients"]

_MOST_THREADS, _MOST_BLOCKS = 2048, 32  # of an SM
_MOST_REGISTERS, _MOST_PRODUCTS, _MOST_COPIES = 250, 800, 24  # for a thread in one step, which is unrolled
_MOST_SPLITS, _MOST_SPLIT_BYTES = 192, 2**28
_LONE_WARPS = 4  # in a block, where each is a team
_CYCLES_PER_US, _BYTES_PER_US = 1750, 3.5e6  # of a Hopper GPU; only their proportions matter


class Tiling(NamedTuple):
    """tiles.cuh and team.cuh say what these mean."""

    row_warps: int
    row_tiles: int
    parts: int
    step: int
    stages: int
    splits: int

    @property
    def own(self) -> int:
        return 16 * self.row_warps * self.row_tiles

    @property
    def warps(self) -> int:
        return self.row_warps * self.parts

    def choice(self, kind: str, name: str) -> Choice:
        parameters = {each: getattr(self, each) for each in ("own", "step", "row_warps", "parts", "stages", "splits")}
        template = " (tile={own}x{step}, warps={row_warps}x{parts}, stages={stages}, splits={splits})"
        return Choice.of(kind, name + template, **parameters)


class Launch(NamedTuple):
    tiling: Tiling
    tile_count: int  # of own rows, in one group of one sequence
    most_steps: int
    teams: int  # in a block
    team_bytes: int  # of shared memory
    blocks: int
    resident: int  # blocks on an SM
    estimated_us: float


class Problem(NamedTuple):
    graph: AttentionSpec
    kind: Pass
    exact: bool  # float32 as three TF32 products

    @property
    def lengths(self) -> tuple[int, int]:
        """The own rows of a group, and the rows that one of them sees at most."""
        graph = self.graph
        sharing, (before, after) = graph.q[1] // graph.groups, graph.band
        reach = math.inf if before is None or after is None else before + after + 1
        if self.kind == "key_gradients":
            return graph.k[2], int(min(graph.q[2], reach)) * sharing
        return graph.q[2] * sharing, int(min(graph.k[2], reach))

    def slice_bytes(self, parts: int) -> tuple[int, int]:
        """Of a key and of a value, for one warp."""
        itemsize = self.graph.inputs[0].itemsize
        keys, values = (-(-shape[3] * itemsize // (32 * parts)) * 32 for shape in (self.graph.k, self.graph.v))
        return keys, values


def launches(problem: Problem, gpu: Gpu) -> list[Launch]:
    """The tilings that fit the GPU, the cheapest first."""
    found = filter(None, (_launch(problem, gpu, tiling) for tiling in dict.fromkeys(_tilings(problem, gpu))))
    return sorted(found, key=lambda launch: (launch.estimated_us, launch.tiling))


def _tilings(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    own, streamed = problem.lengths
    whole = -(-streamed // 16) * 16
    steps = [step for step in (16, 32, 64) if step < whole] + [whole] * (whole <= 128)
    for row_warps, row_tiles, parts in itertools.product((1, 2, 4, 8), (1, 2), (1, 2, 4, 8)):
        rows, warps = 16 * row_warps * row_tiles, row_warps * parts
        if warps > 8 or (rows > 16 and rows >= 2 * own) or (parts > 1 and max(problem.slice_bytes(parts)) < 64):
            continue
        teams = problem.graph.q[0] * problem.graph.groups * -(-own // rows)
        for step in steps:
            count = -(-streamed // step)
            wanted = [gpu.sm_count * on_an_sm // (teams * warps) for on_an_sm in (4, 8, 16, 32)]
            for splits in (
                [1] if problem.kind == "key_gradients" else [1, *wanted, *[2, 3] * (teams < 4 * gpu.sm_count)]
            ):
                each = -(-count // max(1, min(splits, _MOST_SPLITS)))
                for stages in (1, 2, 3):
                    yield Tiling(row_warps, row_tiles, parts, step, min(stages, each + (each > 1)), -(-count // each))


def _launch(problem: Problem, gpu: Gpu, tiling: Tiling) -> Launch | None:
    (graph, kind, exact), (_, row_tiles, parts, step, stages, splits) = problem, tiling
    (own, streamed), (keys, values), itemsize = problem.lengths, problem.slice_bytes(parts), graph.inputs[0].itemsize
    dotted = keys + values * graph.backward
    summed = {"forward": values, "query_gradient": keys, "key_gradients": keys + values}[kind]
    threads, score_sets = 32 * tiling.warps, 1 + graph.backward

    pitches = parts * (keys + values) + 32
    own_bytes = tiling.own * (pitches if graph.backward else parts * keys + 16)
    exchange_bytes = (parts > 1) * score_sets * threads * row_tiles * step * 2
    team_bytes = own_bytes + stages * step * (pitches + 8 * graph.backward) + exchange_bytes
    tile_count = -(-own // tiling.own)
    count = graph.q[0] * graph.groups * tile_count * splits
    teams = _LONE_WARPS if tiling.warps == 1 and count > _MOST_BLOCKS * gpu.sm_count else 1

    copies = step * pitches // 16 // threads
    products = row_tiles * step // 8 * (dotted + summed) // 32 * (3 if exact else 1)
    held = row_tiles * (summed // itemsize + score_sets * step) // 2
    registers = 44 + held + 8 * row_tiles * (1 + exact) + min(copies, 8) * (streamed > step)
    room = gpu.resident_blocks(teams * team_bytes, registers * threads * teams)
    resident = min(room, _MOST_THREADS // (threads * teams), _MOST_BLOCKS)
    split_bytes = (splits > 1) * count * min(own, tiling.own) * parts * summed // itemsize * 4
    too_large = registers > _MOST_REGISTERS or products > _MOST_PRODUCTS or copies > _MOST_COPIES * (1 + (step == 16))
    if not resident or too_large or split_bytes > _MOST_SPLIT_BYTES:
        return None

    # In an SM's cycles: what a team asks of the tensor cores, shared memory, the other units and the L2 cache, and
    # how long it takes however idle those are.
    steps, blocks = -(-streamed // (step * splits)), -(-count // teams)
    fetched = (min(own, tiling.own) * dotted + min(streamed, steps * step) * (keys + values)) * parts
    loads = (16 * row_tiles * dotted + step * (dotted + summed)) / 128 + (parts > 1) * parts * row_tiles * step / 2
    instructions = row_tiles * step * 5 + row_tiles * summed / itemsize / 2 + 12 * copies + 60
    instructions += (itemsize == 4) * (loads * 2 + products * 2 * exact)
    units = (1.6 * products, loads, instructions / 4)
    busy = tiling.warps * (steps * (max(units) + 0.4 * sum(units)) + 80) + fetched / 60
    step_cycles = 200 + 7 * products + 2 * instructions
    alone = 1800 + steps * (step_cycles + 1100 if stages == 1 else max(step_cycles, 1400 / (stages - 1)))
    on_an_sm = -(-blocks // gpu.sm_count)
    cycles = math.hypot(on_an_sm * teams * busy, max(1, on_an_sm / resident) * alone)
    time_us = 1.2 + math.hypot(cycles / _CYCLES_PER_US, bytes_moved(graph) / _BYTES_PER_US)
    time_us += (splits > 1) * (1.5 + splits / 100 + 2 * split_bytes / _BYTES_PER_US)

    all_streamed = graph.q[2] * graph.q[1] // graph.groups if kind == "key_gradients" else graph.k[2]
    most_steps = -(-all_streamed // (step * splits))
    return Launch(tiling, tile_count, most_steps, teams, team_bytes, blocks, min(resident, on_an_sm), time_us)
