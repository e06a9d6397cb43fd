"""Writes the CUDA kernel for some remaps. They share one launch, since a launch costs as much as a small copy."""

import math
from collections.abc import Sequence
from pathlib import Path

from ...ops.cuda_epilogue import fused_source
from ...ops.kernel import BITS, Kernel, cuda_source, dtype_code
from ...ops.product import Product
from .remap import Condition, Definition, Digit, InRange, Linear, Multiple, Phase, Remap, Rest
from .remap_layout import THREADS, Layout, layout_of

_REMAP = Path(__file__).with_name("remap.cu")
_FINISH = Path(__file__).with_name("finish.cu")
_MOST_UNROLLED = 32


def in_c(item: Definition | Condition) -> str:
    """U(x) is x as an unsigned number."""
    match item:
        case Linear(constant, terms):
            return " + ".join([str(constant), *(f"{name} * {factor}" for name, factor in terms)])
        case Rest(at, less, sign):
            return f"({at or 0} - ({in_c(less)})) * {sign}"
        case Digit(number, weight, base):
            return f"U({number}) / {weight}" + (f" % {base}" if base else "")
        case Phase(at, offset, step, turn):
            return f"U({at or 0} - {offset}) % {step} + {turn} * {step}"
        case InRange(name, size, can_be_below, can_be_above):
            return " && ".join([f"{name} >= 0"] * can_be_below + [f"{name} < {size}"] * can_be_above)
        case Multiple(name, step):
            return f"U({name}) % {step} == 0"


def _struct(name: str, step: Remap, layout: Layout) -> str:
    lines = []
    for flat, coordinates in (("row", step.coordinates[: layout.split]), ("column", step.coordinates[layout.split :])):
        weight = math.prod(size for _, size in coordinates)
        for position, (coordinate, size) in enumerate(coordinates):
            weight //= size
            lines.append(f"const I {coordinate} = {flat} / {weight}" + (f" % {size};" if position else ";"))
    definitions = [f"const I {variable} = {in_c(expression)};" for variable, expression in step.definitions]
    condition = " && ".join(map(in_c, step.conditions)) or "true"
    if step.sums:
        unroll = "#pragma unroll" + ("" if math.prod(size for _, size in step.sums) <= _MOST_UNROLLED else " 4")
        loops = [
            line for axis, size in step.sums for line in (unroll, f"for (I {axis} = 0; {axis} < {size}; {axis}++)")
        ]
        dtype = dtype_code(step.dtype)
        term = f"if ({condition}) sum += (float)load(source, {dtype}, {in_c(step.offset)});"
        result = f"Result result; store(&result, {dtype}, 0, sum); return result;"
        lines += ["float sum = 0;", *loops, "{", *definitions, term, "}", result]
    else:
        lines += [*definitions, f"return {condition} ? *(const Result*)(source + ({in_c(step.offset)})) : Result{{}};"]
    large = max(step.elements, step.source_elements) >= 2**30
    body = "\n        ".join(lines)
    return f"""
struct {name} {{
    typedef {BITS[step.element_bytes]} T;
    typedef {"i64" if large else "int"} I;
    typedef {"u64" if large else "unsigned"} Unsigned;
    static const Unsigned ROWS = {layout.rows}, COLUMNS = {layout.columns};
    static const int VECTOR = {layout.vector}, TILE = {layout.tile}, RUN = {step.run if layout.tile else 1};
    typedef Vector<T, RUN> Result;
    static __device__ Result value(const T* source, Unsigned row, Unsigned column) {{
        typedef Unsigned U;
        {body}
    }}
}};
"""


def remap_kernel(steps: Sequence[Remap], weights_only: bool = False, epilogue_of: Product | None = None) -> Kernel:
    """One kernel for independent remaps. With `epilogue_of`, it applies that graph's epilogue to its only target."""
    added = [tensor.name for tensor in epilogue_of.operands + epilogue_of.outputs] if epilogue_of else []
    operands = tuple(dict.fromkeys([*(name for step in steps for name in (step.source, step.target)), *added]))
    buffers = {name: f"buffer{position}" for position, name in enumerate(operands)}
    if epilogue_of:
        name, source = "epilogue", fused_source(epilogue_of, _REMAP, _FINISH, THREADS=THREADS)
        finish = "Finish{Epilogue{{" + ", ".join(map(buffers.__getitem__, added)) + "}}}"
    else:
        name, source, finish = "rearrange", cuda_source(_REMAP, THREADS=THREADS), "Store()"
    blocks, branches = 0, ["    await_previous_kernel();\n"]
    for number, step in enumerate(steps):
        layout = layout_of(step)
        source += _struct(f"Remap{number}", step, layout)
        call = f"remap<Remap{number}>({buffers[step.source]}, {buffers[step.target]}, blockIdx.x - {blocks}, {finish})"
        blocks += layout.blocks
        branches.append(f"    if (blockIdx.x < {blocks}) return {call};\n")
    parameters = ", ".join(f"void* {buffer}" for buffer in buffers.values())
    source += f'extern "C" __global__ void __launch_bounds__(THREADS) {name}({parameters}) {{\n{"".join(branches)}}}\n'
    return Kernel(name, source, operands, blocks, THREADS, weights_only, may_start_early=True)
