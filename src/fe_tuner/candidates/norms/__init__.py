"""Group norms by kernels of our own, since cuDNN has only the instance norm."""

from pathlib import Path

from ...hardware import Gpu
from ...ops import Graph
from ...ops.cuda_epilogue import fused_source
from ...ops.kernel import Kernel
from ...ops.norm.graph import GroupNorm
from ...program import Choice, Program
from ...search.options import Options, Restrictions
from ...search.source import Candidate, Context, Source
from .tiling import Tiling, tilings

_NAME = "norms"
_SOURCE = Path(__file__).with_name("group_norm.cu")
_STEPS = {"ADDS": 0, "MERGES": 1, "NORMALIZES": 2}


def program(graph: GroupNorm, tiling: Tiling) -> Program:
    constants = {name.upper(): value for name, value in tiling._asdict().items()} | _STEPS
    constants |= {"UNIT": tiling.unit, "NORM_GROUPS": graph.groups, "GROUP_CHANNELS": graph.group_channels}
    flags = {"AFFINE": graph.affine, "CHANNELS_LAST": graph.layout == "nhwc", "MERGED": tiling.merged}
    constants |= {name: int(flag) for name, flag in flags.items()}
    constants |= {"EPS": f"(float){graph.eps!r}", "AFFINE_ITEM": "float" if graph.affine_dtype else "ITEM"}

    def kernel(name: str, step: str, operands: tuple[str, ...], blocks: int, threads: int) -> Kernel:
        return Kernel(
            name, fused_source(graph, _SOURCE, STEP=step, **constants), operands, blocks, threads, may_start_early=True
        )

    groups, steps, temporaries = graph.x[0] * graph.groups, [], []
    if tiling.parts > 1:
        temporaries.append(("sums'", 16 * groups * tiling.parts))
        steps.append(kernel("norm_sums", "ADDS", ("x", "sums'"), tiling.blocks, tiling.threads))
    if tiling.merged:
        temporaries.append(("statistics'", 8 * groups))
        steps.append(kernel("norm_statistics", "MERGES", ("sums'", "statistics'"), groups, 32))
    core, others = ([tensor.name for tensor in each] for each in (graph.core_inputs, graph.operands + graph.outputs))
    operands = (*core, *(name for name, _ in temporaries[-1:]), *others)
    steps.append(kernel("group_norm", "NORMALIZES", operands, tiling.blocks, tiling.threads))
    sizes = {"width": tiling.lanes * tiling.vector, "threads": tiling.threads, "parts": tiling.parts}
    choice = Choice.of("norm", "norm kernel (width={width}, threads={threads}, parts={parts})", **sizes)
    return Program(tuple(steps), tuple(temporaries), (choice,), source=_NAME)


def first_guess(graph: GroupNorm, gpu: Gpu) -> Program:
    return program(graph, tilings(graph, gpu)[0])


class Norms(Source):
    name, version = _NAME, 1

    def applies(self, graph: object, options: Options) -> bool:
        return isinstance(graph, GroupNorm)

    def first_guess(self, graph: Graph, gpu: Gpu, restrictions: Restrictions) -> Program | None:
        return first_guess(graph, gpu) if isinstance(graph, GroupNorm) else None

    def candidates(self, context: Context) -> list[Candidate]:
        graph = context.graph
        assert isinstance(graph, GroupNorm)
        found = tilings(graph, context.bench.gpu())
        return [Candidate(program(graph, tiling), 1.5 * 0.95**place) for place, tiling in enumerate(found)]


SOURCE = Norms()
