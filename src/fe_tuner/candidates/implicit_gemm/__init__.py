"""A tensor-core kernel of our own, for layers that memory or latency bounds, small groups, and any epilogue."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from ...hardware import Gpu
from ...ops import BUILDERS, Graph
from ...ops.conv.graph import Convolution
from ...ops.kernel import HEADERS, Kernel, cuda_source
from ...ops.matmul.graph import Matmul
from ...ops.product import Product
from ...program import Program
from ...search.options import Options
from ...search.source import Candidate, Context, Source
from ..forms.form import Form
from ..forms.fusion import fused
from ..forms.remap_kernel import EPILOGUE, epilogue_constants
from ..forms.rules import all_forms
from .tiling import Axes, Box, Launch, axes_of, cudnn_estimate_us, launches

BOXES = Path(__file__).with_name("boxes.cuh")
_CONVOLVE = Path(__file__).with_name("convolve.cu")
_AXES = ("BATCH_AXIS", "DEPTH_AXIS", "HEIGHT_AXIS", "WIDTH_AXIS")
_MOST_FORMS, _MOST_CANDIDATES = 3, 12
_PROMISE_IF_LEVEL, _MOST_PROMISE, _EACH_PLACE = 1.2, 1.4, 0.93
_HOPELESS = 0.44  # no layer with a smaller estimated gain has been seen to come near cuDNN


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
        settings = graph.epilogue.arguments | {"dtype": graph.dtype, "layout": "nhwc"}
        graph = BUILDERS["conv"]((1, depth, rows), (columns, depth, 1), **settings)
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
    source = cuda_source(
        *EPILOGUE,
        HEADERS / "vectors.cuh",
        HEADERS / "warps.cuh",
        BOXES,
        _CONVOLVE,
        **epilogue_constants(graph) | constants,
        GROUPS=graph.groups,
        INPUT_CHANNELS=graph.channels,
        RESIDENT=launch.resident,
    )
    sizes = (launch.blocks, 32 * tiling.warps)
    kernel = Kernel("implicit_gemm", source, operands, *sizes, shared_bytes=launch.shared_bytes, may_start_early=True)
    words = (
        f"implicit GEMM (tile={tiling.rows}x{tiling.columns}x{8 * tiling.split * tiling.pieces}, "
        f"warps={tiling.row_warps}x{tiling.column_warps}x{tiling.split}, groups={tiling.side}, stages={tiling.stages})"
    )
    return Program((kernel,), form=words)


def _forms(graph: Product) -> Iterator[Form]:
    """The graph itself if the kernel can run it, and the cheapest forms whose inner graph it can."""
    if _as_convolution(graph):
        yield Form("", graph, tuple(tensor.name for tensor in graph.inputs + graph.outputs), (), ())
        return
    forms = [form for form in all_forms(graph.bare or graph) if _as_convolution(form.inner)]
    for form in forms[:_MOST_FORMS]:
        yield fused(graph, form, any_epilogue=True) if graph.bare else form


def candidates(graph: Graph, gpu: Gpu, constant_weights: bool = False, most: int = _MOST_CANDIDATES) -> list[Candidate]:
    """The most promising first. The promise follows the estimated gain over cuDNN on the same inner graph."""
    if not _may_have_kernels(graph) or float(gpu.capability) < 8:
        return []
    ranked = []
    for number, form in enumerate(_forms(graph)):
        inner, around = _as_convolution(form.inner), form.program(constant_weights)
        assert inner
        found, theirs_us = launches(inner, gpu)[:most], cudnn_estimate_us(inner)
        if found and (gain := theirs_us / found[0].estimated_us) > _HOPELESS:
            best = min(_MOST_PROMISE, _PROMISE_IF_LEVEL * gain**0.5) * _EACH_PLACE**number
            each_place = _EACH_PLACE ** (2 if form.words else 1)  # the forms share the places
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
