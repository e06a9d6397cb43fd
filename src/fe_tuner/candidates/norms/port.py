"""The group norm's kernels in Triton. No search offers them until they have been timed."""

import struct
from typing import Any

from ...hardware import Gpu
from ...ops.kernel import Kernel
from ...ops.norm.graph import GroupNorm
from ...ops.tensor import packed
from ...ops.triton_kernel import Constant, Wide, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
from ...program import Choice, Program
from .tiling import Tiling, tilings

_REGISTERS = 64  # with more, a large block would be alone on its SM


def _shared_arguments(tiling: Tiling, at_once: int) -> dict[str, Any]:
    slots, own_groups = tiling.threads // tiling.lanes, tiling.lanes * tiling.vector // tiling.group_width
    units, vectors = tiling.group_width // tiling.unit, tiling.width // tiling.vector
    integer = integer_for(tiling.rows + tiling.parts, at_once * slots * tiling.width)
    sizes = tiling.rows, -(-tiling.rows // tiling.parts), vectors, tiling.width // tiling.group_width, -(-tiling.turns // at_once) * at_once * slots
    return {
        "matrix": tuple(map(integer, sizes)),
        "block": (slots, own_groups, *map(divisor, (tiling.lanes, units, vectors // tiling.lanes, tiling.parts))),
        "THREADS": Constant(tiling.threads),
        "VECTOR": Constant(tiling.vector),
        "UNIT": Constant(tiling.unit),
        "GROUPS": Constant(power_of_two(own_groups)),
        "TERMS": Constant(power_of_two(slots * units) if own_groups > 1 else 1),
        "AT_ONCE": Constant(at_once),
    }


def _numbers(graph: GroupNorm) -> tuple[int, int]:
    """The bits of two floats, since a kernel's arguments are integers."""
    share, eps = struct.unpack("<qi", struct.pack("<df", 1 / graph.product_sizes[2], graph.eps))
    return Wide(share), eps


def program(graph: GroupNorm, tiling: Tiling, at_once=(4, 4), registers=_REGISTERS) -> Program:
    (x, *affine), groups, warps = graph.core_inputs, graph.x[0] * graph.groups, tiling.threads // 32
    sums = packed("sums'", (groups, tiling.parts, 2), "float64") if tiling.parts > 1 else None
    statistics = packed("statistics'", (groups,), "int64") if tiling.merged else None
    shared, channels_first = _shared_arguments(tiling, at_once[1]), None
    steps: list[Kernel] = []
    if sums:
        steps.append(triton_kernel("group_norm:norm_sums", tiling.blocks, {"x": x, "sums": sums} | _shared_arguments(tiling, at_once[0]), registers, warps=warps))
        teams = 1 if statistics else max(warps, shared["GROUPS"].value)
        shared["GROUPS"], shared["TERMS"] = Constant(teams), Constant(max(1, tiling.threads // teams))
    if statistics:
        merging: dict[str, Any] = {
            "sums": sums,
            "statistics": statistics,
            "parts": tiling.parts,
            "numbers": _numbers(graph),
        }
        steps.append(triton_kernel("group_norm:norm_statistics", groups, merging, warps=1))
    if graph.layout == "nchw":
        rows = divisor(tiling.rows // graph.group_channels, integer_for(tiling.rows))
        channels_first = graph.group_channels, divisor(graph.groups), rows
    arguments = {
        "x": x,
        "affine": tuple(affine) or None,
        "sums": None if statistics else sums,
        "statistics": statistics,
        "tensors": graph.operands + graph.outputs,
        **shared,
        "numbers": _numbers(graph),
        "channels_first": channels_first,
        **epilogue_constants(graph.epilogue),
    }
    steps.append(triton_kernel("group_norm:group_norm", tiling.blocks, arguments, registers, warps=warps))
    sizes = {"width": tiling.lanes * tiling.vector, "threads": tiling.threads, "parts": tiling.parts}
    choice = Choice.of("norm_rows", "norm kernel (width={width}, threads={threads}, parts={parts})", **sizes)
    temporaries = tuple((tensor.name, tensor.nbytes) for tensor in (sums, statistics) if tensor)
    return Program(tuple(steps), temporaries, (choice,), source="norms")


def first_guess(graph: GroupNorm, gpu: Gpu) -> Program:
    return program(graph, tilings(graph, gpu)[0])
