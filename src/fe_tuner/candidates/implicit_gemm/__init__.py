"""Tensor-core kernels of our own, for layers that memory or latency bounds, small groups, and any epilogue."""

from functools import partial
from pathlib import Path

from ...hardware import Gpu
from ...ops import Graph
from ...ops.conv.graph import Convolution
from ...ops.cuda_epilogue import fused_source
from ...ops.kernel import HEADERS, Kernel
from ...program import Choice, Program
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from . import warpgroups
from .offers import HOPELESS, HOPELESS_FOR_WARPGROUPS, MOST_CANDIDATES, Offer, may_have_kernels, ranked
from .tiling import Axes, Box, Launch, axes_of, launches

BOXES = Path(__file__).with_name("boxes.cuh")
_SHARED = (HEADERS / "warps.cuh", BOXES, BOXES.with_name("block.cuh"))
_BY_WARPS: tuple[Path, ...] = (*_SHARED, BOXES.with_name("convolve.cu"))
_BY_WARPGROUPS: tuple[Path, ...] = (*_SHARED, BOXES.with_name("warpgroups.cuh"), BOXES.with_name("by_warpgroups.cu"))
_AXES = ("BATCH_AXIS", "DEPTH_AXIS", "HEIGHT_AXIS", "WIDTH_AXIS")


def axis_constants(axes: Axes, box: Box) -> dict[str, object]:
    """What boxes.cuh needs."""
    return {name: ", ".join(map(str, (*axis, size))) for name, axis, size in zip(_AXES, axes, box.sizes)}


def kernel_program(graph: Convolution, launch: Launch, operands: tuple[str, ...]) -> Program:
    tiling, constants = launch.tiling, axis_constants(axes_of(graph), launch.box)
    constants |= {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= {"GROUPS": graph.groups, "INPUT_CHANNELS": graph.channels}
    constants["RESIDENT"] = launch.resident
    sizes = {"rows": tiling.rows, "columns": tiling.columns, "depth": 8 * tiling.split * tiling.pieces}
    if tiling.teams:
        name, files, threads = "warpgroup_gemm", _BY_WARPGROUPS, 32 * tiling.warps * tiling.teams
        constants |= warpgroups.product_constants(graph.dtype, tiling)
        words = "warpgroup GEMM (tile={rows}x{columns}x{depth}, warps={warps}, teams={teams}, stages={stages})"
        sizes |= {"warps": tiling.warps, "teams": tiling.teams}
    else:
        name, files, threads = "implicit_gemm", _BY_WARPS, 32 * tiling.warps
        words = "implicit GEMM (tile={rows}x{columns}x{depth}, warps={row_warps}x{column_warps}x{split}, "
        words += "groups={groups}, stages={stages})"
        sizes |= {each: getattr(tiling, each) for each in ("row_warps", "column_warps", "split")} | {
            "groups": tiling.side
        }
    source = fused_source(graph, *files, **constants)
    kernel = Kernel(
        name, source, operands, launch.blocks, threads, shared_bytes=launch.shared_bytes, may_start_early=True
    )
    return Program((kernel,), choices=(Choice.of(name, words, **sizes, stages=tiling.stages),))


def _offers(gpu: Gpu, graph: Convolution) -> list[list[Offer]]:
    return [
        [Offer(launch.estimated_us, partial(kernel_program, graph, launch), hopeless) for launch in own(graph, gpu)]
        for own, hopeless in ((launches, HOPELESS), (warpgroups.launches, HOPELESS_FOR_WARPGROUPS))
    ]


def candidates(graph: Graph, gpu: Gpu, constant_weights: bool = False, most: int = MOST_CANDIDATES) -> list[Candidate]:
    """The most promising first."""
    if not may_have_kernels(graph) or float(gpu.capability) < 8:
        return []
    return ranked(graph, partial(_offers, gpu), constant_weights, most)


class ImplicitGemm(Source):
    name, version = "implicit GEMM", 1

    def applies(self, graph: object, options: Options) -> bool:
        return may_have_kernels(graph) and options.forms

    def candidates(self, context: Context) -> list[Candidate]:
        return candidates(context.graph, context.bench.gpu(), context.options.constant_weights)


SOURCE = ImplicitGemm()
