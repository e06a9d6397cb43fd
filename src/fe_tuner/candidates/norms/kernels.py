"""The launches of `kernels/group_norm.py` for one tiling."""

from typing import Any

from ...ops.kernel import Kernel
from ...ops.norm.graph import Norm
from ...ops.norm.statistics import numbers, partial_sums, statistics_kernel
from ...ops.tensor import packed
from ...ops.triton_kernel import Constant, divisor, epilogue_constants, integer_for, power_of_two, triton_kernel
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


def program(graph: Norm, tiling: Tiling) -> Program:
    groups, size, warps = graph.product_sizes[0], graph.product_sizes[2], tiling.threads // 32
    x, shared, channels_first = graph.core_inputs[0], _shared_arguments(tiling), None
    sums = partial_sums(groups, tiling.parts) if tiling.parts > 1 and not graph.given_stats else None
    pairs = packed("statistics'", (groups,), "int64") if sums and tiling.merged else None
    statistics = (pairs,) if pairs else graph.statistics * graph.given_stats
    steps: list[Kernel] = []
    if sums:
        arguments = {"x": x, "sums": sums} | shared
        steps.append(triton_kernel("group_norm:norm_sums", tiling.blocks, arguments, _REGISTERS, warps=warps))
        steps += [statistics_kernel(sums, statistics, size, graph.eps)] if statistics else []
    if sums or statistics:
        teams = 1 if statistics else max(warps, shared["GROUPS"].value)  # so that none spans two warps
        shared["GROUPS"], shared["TERMS"] = Constant(teams), Constant(max(1, tiling.threads // teams))
    if graph.layout == "nchw":
        rows = divisor(tiling.rows // graph.group_channels, integer_for(tiling.rows))
        channels_first = graph.group_channels, divisor(graph.sample_groups), rows
    arguments = {
        "x": x,
        "affine": graph.weights or None,
        "sums": None if statistics else sums,
        "statistics": statistics or None,
        "tensors": graph.operands + graph.outputs[: len(graph.epilogue.outputs)],
        **({"saved": graph.statistics} if graph.stats else {}),
        **shared,
        "numbers": numbers(size, graph.eps),
        "channels_first": channels_first,
        **epilogue_constants(graph.epilogue),
    }
    # Where each element of a vector has statistics of its own, they would spill.
    has_many = graph.stats or graph.given_stats
    registers = 2 * _REGISTERS if has_many and tiling.unit == 1 and tiling.threads <= 512 else _REGISTERS
    steps.append(triton_kernel("group_norm:group_norm", tiling.blocks, arguments, registers, warps=warps))
    sizes = {"width": tiling.lanes * tiling.vector, "threads": tiling.threads, "parts": tiling.parts}
    choice = Choice.of("norm", "norm kernel (width={width}, threads={threads}, parts={parts})", **sizes)
    temporaries = tuple((tensor.name, tensor.nbytes) for tensor in (sums, pairs) if tensor)
    return Program(tuple(steps), temporaries, (choice,), source=NAME)
