"""Weight gradients with few or odd channels in a group, on the tensor cores, by kernels of our own."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from ...hardware import Gpu
from ...ops.conv.graph import Convolution
from ...ops.kernel import HEADERS, Kernel, cuda_source, element_constants
from ...ops.tensor import is_fp8
from ...program import Choice, Program
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from .boxes import axis_constants
from .tiling import Launch, launches

_HERE = Path(__file__).parent
_MOST_CANDIDATES, _PROMISE, _EACH_PLACE = 12, 1.35, 0.93
_FEW_CHANNELS, _MOST_CHANNELS, _MOST_TAPS = 48, 256, 128
_SUM_THREADS = 256


def _has_kernels(graph: object) -> TypeGuard[Convolution]:
    if not isinstance(graph, Convolution) or graph.op != "conv_wgrad" or is_fp8(graph.dtype):
        return False
    fewest, most = sorted((graph.channels, graph.filters))
    is_awkward = fewest <= _FEW_CHANNELS or bool((fewest % 8 or most % 8) and most <= _MOST_CHANNELS)
    fits = max(tensor.span for tensor in graph.tensors) < 2**31 and math.prod(graph.filter_shape[2:]) <= _MOST_TAPS
    return is_awkward and fits and not (graph.is_depthwise and graph.filters == 1)


def _program(launch: Launch) -> Program:
    (graph, swapped, merged), tiling = launch.problem, launch.tiling
    constants = element_constants(graph.dtype) | axis_constants(launch.problem.axes, launch.box)
    constants |= {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= {name.upper(): getattr(launch, name) for name in ("chunks", "column_blocks", "all_row_tiles")}
    constants |= zip(("SHIFTED", "STILL"), launch.problem.channels)
    constants |= {"GROUPS": graph.groups // merged, "CHANNELS_LAST": int(graph.layout == "nhwc")}
    products = Kernel(
        "weight_gradient_parts",
        cuda_source(
            HEADERS / "warps.cuh", _HERE / "boxes.cuh", _HERE / "products.cu", **constants, RESIDENT=launch.resident
        ),
        ("dy", "x", "parts'") if swapped else ("x", "dy", "parts'"),
        launch.shares * tiling.parts,
        32 * tiling.row_warps * tiling.slices,
        shared_bytes=launch.shared_bytes,
        may_start_early=True,
        tf32=graph.dtype == "float32",
    )
    lanes = 32 if tiling.parts <= 64 else 8
    constants |= {"LANES": lanes, "SUM_THREADS": _SUM_THREADS, "SWAPPED": int(swapped), "MERGED": merged}
    constants |= {"CHANNELS": graph.channels, "FILTERS": graph.filters, "TAP_COUNT": math.prod(graph.filter_shape[2:])}
    source, blocks = cuda_source(_HERE / "sum.cu", **constants), launch.vectors // lanes
    total = Kernel("weight_gradient_sum", source, ("parts'", "dw"), blocks, _SUM_THREADS, may_start_early=True)
    shifted = "dy" if swapped else "x"
    choice = Choice.of(
        f"weight_gradient_{shifted}",
        f"weight gradient kernel (taps on {shifted}, "
        "groups={groups}, tile={chunk}x{columns}x{pixels}, warps={row_warps}x{slices}, stages={stages}, parts={parts})",
        groups=merged,
        columns=8 * tiling.column_tiles,
        pixels=math.prod(launch.box.sizes),
        **{name: getattr(tiling, name) for name in ("chunk", "row_warps", "slices", "stages", "parts")},
    )
    return Program((products, total), (("parts'", 16 * launch.vectors * tiling.parts),), (choice,), _spreads(launch))


def _spreads(launch: Launch) -> bool:
    """Whether a real pixel may meet a zero that stands for no pixel, and for no padding either."""
    (graph, swapped, _), axes, sizes = launch.problem, launch.problem.axes, launch.box.sizes
    if math.prod(graph.filter_shape[2:]) == 1 and not any(map(any, graph.padding)) and set(graph.stride) == {1}:
        return bool(math.prod(sizes) % 16)  # both tensors end together, and the last product repeats the first pixel
    return bool(swapped or math.prod(sizes) % 16 or any(axis.outputs % size for axis, size in zip(axes, sizes)))


def programs(graph: object, gpu: Gpu) -> Iterator[Program]:
    """A program for each tiling that fits the GPU, the most promising first."""
    if _has_kernels(graph) and float(gpu.capability) >= 8:
        yield from map(_program, launches(graph, gpu))


class WeightGradient(Source):
    name, version = "weight gradient", 1

    def applies(self, graph: object, options: Options) -> bool:
        return _has_kernels(graph) and options.forms and (options.tf32 or graph.dtype != "float32")

    def candidates(self, context: Context) -> Iterator[Candidate]:
        for place, program in zip(range(_MOST_CANDIDATES), programs(context.graph, context.bench.gpu())):
            yield Candidate(program, _PROMISE * _EACH_PLACE**place)


SOURCE = WeightGradient()
