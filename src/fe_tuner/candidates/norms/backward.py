"""The tilings of a norm's backward pass, and the launches of `kernels/norm_backward.py` for each."""

import math
import struct
from typing import Any, NamedTuple

from ...fusion.epilogue import Epilogue
from ...hardware import Gpu
from ...ops.norm.statistics import partial_sums
from ...ops.norm_backward.graph import DY, NormBackward
from ...ops.summed.kernels import totals_kernel
from ...ops.tensor import Tensor, packed
from ...ops.triton_kernel import Constant, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
from ...program import Choice, Program
from .kernels import NAME
from .tiling import BLOCKS_OF_ONE_PASS

_SECTOR_BYTES, _WIDEST_BYTES = 32, 256  # of a block's share of a row
_LOADS = 8  # vectors that a thread has in flight, at most
_MOST_TURNS = 1024  # rows for a thread, whose float32 sums must keep their digits
_BLOCKS_ON_AN_SM = (2, 4, 1, 8)
_REGISTERS, _MERGED_AT_ONCE = 128, 256
_MOST_CANDIDATES = 8


class Tiling(NamedTuple):
    """A block takes `columns` channels in one of `parts` runs of a sample's rows. With 0, one kernel does all."""

    columns: int
    threads: int
    parts: int


def _slabs(graph: NormBackward, columns: int) -> int:
    return -(-graph.x[1] // columns)


def _rows(graph: NormBackward, tiling: Tiling) -> int:
    """Of a tile, in which each thread has one vector."""
    return tiling.threads * graph.widest_vector(graph.x[1]) // tiling.columns


def _estimated_us(graph: NormBackward, tiling: Tiling, gpu: Gpu) -> float:
    """A rough time, which only orders the candidates."""
    parts, x = max(1, tiling.parts), graph.outputs[0]
    blocks, slabs = graph.samples * parts * _slabs(graph, tiling.columns), _slabs(graph, tiling.columns)
    on_an_sm, run_bytes = -(-blocks // gpu.sm_count), min(tiling.columns, graph.x[1]) * x.itemsize
    passes = 2 * (1 + graph.gradient.count("element")) + 1
    moving = on_an_sm * graph.pixels / parts * run_bytes * (1 + (slabs > 1) * 16 / run_bytes) * passes / 30_000
    turns = math.ceil(graph.pixels / parts / _rows(graph, tiling) / _at_once(graph.gradient))
    waiting = -(-on_an_sm * tiling.threads // 512) * (2.0 + 2 * turns * 0.8)
    return (4.5 if tiling.parts else 1.5) + math.hypot(moving, waiting)


def tilings(graph: NormBackward, gpu: Gpu) -> list[Tiling]:
    """The most promising first, with the best of each width among the first few."""
    itemsize, vector, found = graph.outputs[0].itemsize, graph.widest_vector(graph.x[1]), []
    widest = min(power_of_two(graph.x[1]), _WIDEST_BYTES // itemsize, 32 * vector)
    for columns in (widest >> n for n in range(4) if not n or (widest >> n) * itemsize >= _SECTOR_BYTES):
        rows, blocks = _rows(graph, Tiling(columns, 256, 1)), graph.samples * _slabs(graph, columns)
        fewest, most = (math.ceil(graph.pixels / (rows * turns)) for turns in (_MOST_TURNS, 4))
        if graph.given_sums:  # which leaves no reason for narrow blocks
            parts = (max(1, min(most, gpu.sm_count * n // blocks)) for n in BLOCKS_OF_ONE_PASS)
            return [Tiling(columns, 256, each) for each in dict.fromkeys(parts)]
        found += [Tiling(columns, 256, max(fewest, min(most, gpu.sm_count * n // blocks))) for n in _BLOCKS_ON_AN_SM]
        if graph.group_channels == 1 and not (graph.affine and graph.samples > 1) and fewest == 1:
            found += [Tiling(columns, threads, 0) for threads in (256, 512)]
    ranked = sorted(dict.fromkeys(found), key=lambda tiling: _estimated_us(graph, tiling, gpu))
    near = [each for each in ranked if _estimated_us(graph, each, gpu) < 2 * _estimated_us(graph, ranked[0], gpu)]
    leaders = {(tiling.columns, bool(tiling.parts)): tiling for tiling in reversed(near)}
    return list(dict.fromkeys([*filter(set(leaders.values()).__contains__, near), *near]))[:_MOST_CANDIDATES]


def _at_once(gradient: Epilogue, more: int = 0) -> int:
    return max(1, _LOADS // (1 + gradient.count("element") + more))


def program(graph: NormBackward, tiling: Tiling) -> Program:
    part_rows = -(-graph.pixels // max(1, tiling.parts))
    parts, vector = -(-graph.pixels // part_rows), graph.widest_vector(graph.x[1])
    slabs, rows, kept = _slabs(graph, tiling.columns), _rows(graph, tiling), next(iter(graph.kept), None)
    # Offsets within a part, and the numbers of all rows.
    integer, row = integer_for((part_rows + _LOADS * rows) * graph.x[1]), integer_for(graph.samples * graph.pixels)
    sizes = {
        "matrix": tuple(map(integer, (graph.pixels, part_rows, graph.x[1] // vector))),
        "divisors": (*map(divisor, (slabs, parts, graph.group_channels)), divisor(math.prod(graph.x[2:]), row)),
    }
    tile = {"VECTOR": Constant(vector), "ROWS": Constant(rows), "COLUMNS": Constant(tiling.columns)}
    given = {"x": graph.core_inputs[1], "statistics": graph.statistics, "affine": graph.weights or None}

    def launch(name: str, gradient: Epilogue, operands: tuple[Tensor, ...], tensors: Any, **numbers: int) -> Any:
        constants = {"AT_ONCE": Constant(_at_once(gradient, bool(tensors.get("residual"))))}
        arguments = {**given, "operands": operands, **tensors, **sizes, **numbers, **tile, **constants}
        blocks, warps = graph.samples * parts * slabs, tiling.threads // 32
        return triton_kernel(name, blocks, arguments | epilogue_constants(gradient), _REGISTERS, warps=warps)

    gradient, operands, steps, temporaries = graph.gradient, graph.operands, [], []
    last: dict[str, Any] = {"residual": next(iter(graph.residuals), None), "totals": None}
    last["given"] = graph.sums if graph.given_sums else None
    last |= {"weight_gradients": graph.weight_gradients or None, "kept": kept}
    if tiling.parts and not graph.given_sums:
        sums = packed("sums'", (graph.samples, graph.x[1], parts, 2), "float32")
        totals = packed("totals'", (graph.product_sizes[0], 2), "float32")
        first = launch("norm_backward:gradient_sums", gradient, operands, {"kept": last["kept"], "sums": sums})
        steps, temporaries = [first, _merging_kernel(graph, sums, totals)], [sums, totals]
        last |= {"totals": totals, "weight_gradients": None, "kept": None}
        if kept:  # which is then less to read than its operands
            gradient, operands = Epilogue((DY.name,), (DY,), None), (kept,)
    [share] = struct.unpack("<i", struct.pack("<f", 1 / graph.product_sizes[2]))
    partials = partial_sums(graph.x[1], graph.samples * parts)._replace(name="dx_sums'") if graph.dx_sum else None
    last |= {"dx": graph.outputs[0], "partials": partials}
    steps.append(launch("norm_backward:norm_gradient", gradient, operands, last, share=share))
    if partials:
        steps, temporaries = [*steps, totals_kernel(partials, graph.dx_sums)], [*temporaries, partials]
    words = "norm gradient kernel (width={width}, threads={threads}, parts={parts})"
    choice = Choice.of("norm_gradient", words, width=tiling.columns, threads=tiling.threads, parts=tiling.parts)
    return Program(tuple(steps), tuple((each.name, each.nbytes) for each in temporaries), (choice,), source=NAME)


def _merging_kernel(graph: NormBackward, sums: Tensor, totals: Tensor) -> Any:
    arguments = {
        "sums": sums,
        "weight": graph.weights[0] if graph.affine else None,
        "totals": totals,
        "weight_gradients": graph.weight_gradients or None,
        "samples": graph.samples,
        "groups": divisor(graph.sample_groups),
        "group_channels": graph.group_channels,
        "parts": divisor(sums.shape[2]),
        "TERMS": Constant(_MERGED_AT_ONCE),
    }
    blocks = graph.product_sizes[0] + graph.affine * graph.x[1]
    return triton_kernel("norm_backward:gradient_totals", blocks, arguments, warps=1)
