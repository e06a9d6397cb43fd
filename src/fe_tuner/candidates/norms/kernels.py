"""The launches of `kernels/group_norm.py` for one tiling."""

import struct
from typing import Any

from ...ops.kernel import Kernel
from ...ops.norm.graph import Norm
from ...ops.tensor import packed
from ...ops.triton_kernel import Constant, Wide, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
from ...program import Choice, Program
from .tiling import Tiling

NAME = "norms"
_AT_ONCE = 4  # loads that a thread has in flight
_REGISTERS = 64  # with more, a large block would be alone on its SM


def _shared_arguments(tiling: Tiling) -> dict[str, Any]:
    slots, own_groups = tiling.threads // tiling.lanes, tiling.lanes * tiling.vector // tiling.group_width
    units, vectors = tiling.group_width // tiling.unit, tiling.width // tiling.vector
    integer = integer_for(tiling.rows + tiling.parts, _AT_ONCE * slots * tiling.width)
    batched_rows = -(-tiling.turns // _AT_ONCE) * _AT_ONCE * slots
    sizes = tiling.rows, -(-tiling.rows // tiling.parts), vectors, tiling.width // tiling.group_width, batched_rows
    return {
        "matrix": tuple(map(integer, sizes)),
        "block": (slots, own_groups, *map(divisor, (tiling.lanes, units, vectors // tiling.lanes, tiling.parts))),
        "THREADS": Constant(tiling.threads),
        "VECTOR": Constant(tiling.vector),
        "UNIT": Constant(tiling.unit),
        "GROUPS": Constant(power_of_two(own_groups)),
        "TERMS": Constant(power_of_two(slots * units) if own_groups > 1 else 1),
        "AT_ONCE": Constant(_AT_ONCE),
    }


def _numbers(graph: Norm) -> tuple[int, int]:
    """The bits of two floats, since a kernel's arguments are integers."""
    share, eps = struct.unpack("<qi", struct.pack("<df", 1 / graph.product_sizes[2], graph.eps))
    return Wide(share), eps


def program(graph: Norm, tiling: Tiling) -> Program:
    (x, *affine), groups, warps = graph.core_inputs, graph.product_sizes[0], tiling.threads // 32
    sums = packed("sums'", (groups, tiling.parts, 2), "float64") if tiling.parts > 1 else None
    statistics = packed("statistics'", (groups,), "int64") if tiling.merged else None
    shared, channels_first = _shared_arguments(tiling), None
    steps: list[Kernel] = []
    if sums:
        steps.append(
            triton_kernel(
                "group_norm:norm_sums", tiling.blocks, {"x": x, "sums": sums} | shared, _REGISTERS, warps=warps
            )
        )
        teams = 1 if statistics else max(warps, shared["GROUPS"].value)  # so that none spans two warps
        shared["GROUPS"], shared["TERMS"] = Constant(teams), Constant(max(1, tiling.threads // teams))
    if statistics:
        merging = {"sums": sums, "statistics": statistics, "parts": tiling.parts, "numbers": _numbers(graph)}
        steps.append(triton_kernel("group_norm:norm_statistics", groups, merging, warps=1))
    if graph.layout == "nchw":
        rows = divisor(tiling.rows // graph.group_channels, integer_for(tiling.rows))
        channels_first = graph.group_channels, divisor(graph.sample_groups), rows
    arguments = {
        "x": x,
        "affine": tuple(affine) or None,
        "sums": None if statistics else sums,
        "statistics": statistics,
        "tensors": graph.operands + graph.outputs[: len(graph.epilogue.outputs)],
        **({"saved": graph.statistics} if graph.stats else {}),
        **shared,
        "numbers": _numbers(graph),
        "channels_first": channels_first,
        **epilogue_constants(graph.epilogue),
    }
    # Where each element of a vector has statistics of its own, saving them too would spill.
    registers = 2 * _REGISTERS if graph.stats and tiling.unit == 1 and tiling.threads <= 512 else _REGISTERS
    steps.append(triton_kernel("group_norm:group_norm", tiling.blocks, arguments, registers, warps=warps))
    sizes = {"width": tiling.lanes * tiling.vector, "threads": tiling.threads, "parts": tiling.parts}
    choice = Choice.of("norm", "norm kernel (width={width}, threads={threads}, parts={parts})", **sizes)
    temporaries = tuple((tensor.name, tensor.nbytes) for tensor in (sums, statistics) if tensor)
    return Program(tuple(steps), temporaries, (choice,), source=NAME)
