"""Tensor-core kernels of our own, for layers that memory or latency bounds, small groups, and any epilogue."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from ...hardware import Gpu
from ...ops import BUILDERS, Graph
from ...ops.conv.graph import Convolution
from ...ops.cuda_epilogue import fused_source
from ...ops.kernel import HEADERS, Kernel
from ...ops.matmul.graph import Matmul
from ...ops.product import Product
from ...program import Choice, Program
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from ..forms.form import Form
from ..forms.fusion import fused
from ..forms.rules import all_forms
from . import warpgroups
from .tiling import Axes, Box, Launch, axes_of, cudnn_estimate_us, launches

BOXES = Path(__file__).with_name("boxes.cuh")
_SHARED = (HEADERS / "warps.cuh", BOXES, BOXES.with_name("block.cuh"))
_BY_WARPS: tuple[Path, ...] = (*_SHARED, BOXES.with_name("convolve.cu"))
_BY_WARPGROUPS: tuple[Path, ...] = (*_SHARED, BOXES.with_name("warpgroups.cuh"), BOXES.with_name("by_warpgroups.cu"))
_AXES = ("BATCH_AXIS", "DEPTH_AXIS", "HEIGHT_AXIS", "WIDTH_AXIS")
_MOST_FORMS, _MOST_CANDIDATES = 3, 12
_PROMISE_IF_LEVEL, _MOST_PROMISE, _EACH_PLACE = 1.2, 1.4, 0.91
# No layer with a smaller estimated gain has been seen to come near cuDNN.
_HOPELESS, _HOPELESS_FOR_WARPGROUPS = 0.44, 0.58


def _may_have_kernels(graph: object) -> TypeGuard[Product]:
    if isinstance(graph, Convolution):
        suits = graph.op != "conv_wgrad" and not graph.is_depthwise
    else:
        suits = isinstance(graph, Matmul) and graph.layout == "nt" and len(graph.b) == 2
    return suits and isinstance(graph, Product) and graph.dtype in ("float16", "bfloat16")


def _as_convolution(graph: Graph) -> Convolution | None:
    """The graph as the kernel sees it, if it can run it on the same memory."""
    if isinstance(graph, Matmul):
        rows, columns, depth = graph.product_sizes
        graph = BUILDERS["conv"]((1, depth, rows), (columns, depth, 1), **graph.shared_arguments | {"layout": "nhwc"})
    if not isinstance(graph, Convolution) or graph.op != "conv" or graph.layout != "nhwc":
        return None
    fits = max(tensor.span for tensor in graph.tensors) < 2**31
    return graph if fits and graph.channels % 8 == graph.filters % 8 == 0 else None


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


def _forms(graph: Product) -> Iterator[Form]:
    """The graph itself if the kernel can run it, and the cheapest forms whose inner graph it can."""
    if _as_convolution(graph):
        yield Form((), graph, tuple(tensor.name for tensor in graph.inputs + graph.outputs), (), ())
        return
    forms = [form for form in all_forms(graph.bare or graph) if _as_convolution(form.inner)]
    for form in forms[:_MOST_FORMS]:
        yield fused(graph, form, any_epilogue=True) if graph.bare else form


def _of_both_kernels(graph: Convolution, gpu: Gpu) -> list[Launch]:
    """The cheapest first. Each place further down one kernel's list counts against it, since estimates err."""
    placed = [*enumerate(launches(graph, gpu)), *enumerate(warpgroups.launches(graph, gpu))]
    placed.sort(key=lambda each: each[1].estimated_us * (1 + each[0] / 20))
    return [launch for _, launch in placed]


def candidates(graph: Graph, gpu: Gpu, constant_weights: bool = False, most: int = _MOST_CANDIDATES) -> list[Candidate]:
    """The most promising first. The promise follows the estimated gain over cuDNN on the same inner graph."""
    if not _may_have_kernels(graph) or float(gpu.capability) < 8:
        return []
    ranked = []
    for number, form in enumerate(_forms(graph)):
        inner, around = _as_convolution(form.inner), form.program(constant_weights)
        assert inner
        found, theirs_us = _of_both_kernels(inner, gpu)[:most], cudnn_estimate_us(inner)
        hopeless = _HOPELESS_FOR_WARPGROUPS if found and found[0].tiling.teams else _HOPELESS
        if found and (gain := theirs_us / found[0].estimated_us) > hopeless:
            best = min(_MOST_PROMISE, _PROMISE_IF_LEVEL * gain**0.5) * _EACH_PLACE**number
            each_place = _EACH_PLACE ** (2 if form.choices else 1)  # the forms share the places
            ranked += [(best * each_place**place, around, inner, launch) for place, launch in enumerate(found)]
    ranked.sort(key=lambda each: -each[0])
    return [
        Candidate(around.with_kernels(kernel_program(inner, launch, around.cudnn_step.operands)), promise)
        for promise, around, inner, launch in ranked[:most]
    ]


class ImplicitGemm(Source):
    name, version = "implicit GEMM", 1

    def applies(self, graph: object, options: Options) -> bool:
        return _may_have_kernels(graph) and options.forms

    def candidates(self, context: Context) -> list[Candidate]:
        return candidates(context.graph, context.bench.gpu(), context.options.constant_weights)


SOURCE = ImplicitGemm()
