"""Writes the CUDA kernel for some remaps. They share one launch, since a launch costs as much as a small copy."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...ops.cuda_epilogue import fused_source
from ...ops.kernel import BITS, Kernel, cuda_source, dtype_code
from ...ops.product import Product
from .remap import Remap

_REMAP = Path(__file__).with_name("remap.cu")
_FINISH = Path(__file__).with_name("finish.cu")
_THREADS = 256
# Below these many elements, more threads help more than wide stores or large tiles do.
_FEW_FOR_VECTORS, _FEW_FOR_LARGE_TILES = 2**16, 2**21
_MOST_UNROLLED = 32


class _Layout(NamedTuple):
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
        return -(-self.rows * self.columns // self.vector // _THREADS)


def _layout(step: Remap) -> _Layout:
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
    return _Layout(
        split, math.prod(sizes[:split]), columns, math.gcd(16 // step.element_bytes, columns) if wide else 1, tile
    )


def _struct(name: str, step: Remap, layout: _Layout) -> str:
    lines = []
    for flat, coordinates in (("row", step.coordinates[: layout.split]), ("column", step.coordinates[layout.split :])):
        weight = math.prod(size for _, size in coordinates)
        for position, (coordinate, size) in enumerate(coordinates):
            weight //= size
            lines.append(f"const I {coordinate} = {flat} / {weight}" + (f" % {size};" if position else ";"))
    definitions = [f"const I {variable} = {expression};" for variable, expression in step.definitions]
    condition = " && ".join(step.conditions) or "true"
    if step.sums:
        unroll = "#pragma unroll" + ("" if math.prod(size for _, size in step.sums) <= _MOST_UNROLLED else " 4")
        loops = [
            line for axis, size in step.sums for line in (unroll, f"for (I {axis} = 0; {axis} < {size}; {axis}++)")
        ]
        dtype = dtype_code(step.dtype)
        term = f"if ({condition}) sum += (float)load(source, {dtype}, {step.offset});"
        result = f"Result result; store(&result, {dtype}, 0, sum); return result;"
        lines += ["float sum = 0;", *loops, "{", *definitions, term, "}", result]
    else:
        lines += [*definitions, f"return {condition} ? *(const Result*)(source + ({step.offset})) : Result{{}};"]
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
        name, source = "epilogue", fused_source(epilogue_of, _REMAP, _FINISH, THREADS=_THREADS)
        finish = "Finish{Epilogue{{" + ", ".join(map(buffers.__getitem__, added)) + "}}}"
    else:
        name, source, finish = "rearrange", cuda_source(_REMAP, THREADS=_THREADS), "Store()"
    blocks, branches = 0, ["    await_previous_kernel();\n"]
    for number, step in enumerate(steps):
        layout = _layout(step)
        source += _struct(f"Remap{number}", step, layout)
        call = f"remap<Remap{number}>({buffers[step.source]}, {buffers[step.target]}, blockIdx.x - {blocks}, {finish})"
        blocks += layout.blocks
        branches.append(f"    if (blockIdx.x < {blocks}) return {call};\n")
    parameters = ", ".join(f"void* {buffer}" for buffer in buffers.values())
    source += f'extern "C" __global__ void __launch_bounds__(THREADS) {name}({parameters}) {{\n{"".join(branches)}}}\n'
    return Kernel(name, source, operands, blocks, _THREADS, weights_only, may_start_early=True)
