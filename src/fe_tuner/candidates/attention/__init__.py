"""Attention by kernels of our own: for few queries, few keys and wide heads, and in float32, which cuDNN lacks."""

from collections.abc import Iterator
from typing import TypeGuard

from ...errors import NoPlanError
from ...hardware import Gpu
from ...ops import Graph
from ...ops.attention.spec import AttentionSpec
from ...program import CudnnStep, Program
from ...search.options import Options, Restrictions
from ...search.source import Candidate, Context, Source
from . import wide_heads
from .programs import NAME, program
from .tiling import Problem, launches

_MOST_CANDIDATES = 12
_FEW_ROWS, _FEW_KEYS, _WIDE = 128, 160, 256  # cuDNN's kernels fill tiles of about these sizes
_LARGEST_INDEX, _WIDEST = 2**30, 2048
_SCORES_BYTES = 2**29
_PROMISE, _EACH_PLACE, _LAST_RESORT = 1.6, 0.94, 0.95


def _can_run(graph: object) -> TypeGuard[AttentionSpec]:
    if not isinstance(graph, AttentionSpec) or graph.fp8 or graph.dropout or graph.bias_grad or graph.form_settings:
        return False
    (batch, heads, queries, size), (_, value_heads, keys, value_size) = graph.q, graph.v
    fits = max(batch * heads * max(queries, keys // 16), 16 * heads // graph.groups * (queries + keys)) < _LARGEST_INDEX
    return fits and max(size, value_size) <= _WIDEST and not (graph.backward and graph.k[1] != value_heads)


def _is_promising(graph: AttentionSpec) -> bool:
    """Whether cuDNN has no kernel for it, or would leave much of its tiles empty."""
    if graph.dtype == "float32" or max(graph.q[3], graph.v[3]) > _WIDE:
        return True
    if graph.backward:
        return max(graph.q[2], graph.k[2]) <= _FEW_KEYS or graph.q[2] < _FEW_ROWS // 4
    return graph.q[2] < _FEW_ROWS or graph.k[2] <= _FEW_KEYS


def programs(graph: object, gpu: Gpu, tf32: bool = True) -> Iterator[Program]:
    """A program for each tiling that fits the GPU, the most promising first."""
    if not _can_run(graph) or float(gpu.capability) < 8:
        return
    problem = Problem(graph, "query_gradient" if graph.backward else "forward", graph.dtype == "float32" and not tf32)
    if not graph.backward:
        yield from (program(problem, launch) for launch in launches(problem, gpu))
    else:
        pairs = zip(launches(problem, gpu), launches(problem._replace(kind="key_gradients"), gpu))
        yield from (program(problem, *pair) for pair in pairs)


def _as_products(context: Context, graph: AttentionSpec) -> Iterator[Candidate]:
    """The first product on each of cuDNN's first plans, and the second on its first."""
    limit = context.options.max_workspace
    program = wide_heads.program(graph, _SCORES_BYTES if limit is None else min(_SCORES_BYTES, limit // 2))
    if program and isinstance(last := program.steps[-1], CudnnStep):
        for plan in context.listed_plans(last.graph)[:1]:
            for rank in range(2):
                yield Candidate(program.with_plan(plan, last.graph), 2 * _PROMISE / (1 + rank), rank)


class Attention(Source):
    name, version = NAME, 1

    def applies(self, graph: object, options: Options) -> bool:
        if not _can_run(graph) or (graph.has_forms and not options.forms):
            return False
        return graph.backward or _is_promising(graph)

    def first_guess(self, graph: Graph, gpu: Gpu, restrictions: Restrictions) -> Program | None:
        if not isinstance(graph, AttentionSpec) or graph.is_in_cudnn:
            return None
        if found := next(programs(graph, gpu, restrictions.tf32), None):
            return found
        raise NoPlanError(f"{graph!r} cannot run on {gpu.model}: it is too large for the kernels of float32 attention")

    def last_resort(self, graph: Graph, gpu: Gpu, restrictions: Restrictions) -> Program | None:
        return next(programs(graph, gpu), None) if _can_run(graph) and graph.backward and restrictions.forms else None

    def candidates(self, context: Context) -> Iterator[Candidate]:
        graph = context.graph
        assert isinstance(graph, AttentionSpec)
        if max(graph.q[3], graph.v[3]) > _WIDE:
            yield from _as_products(context, graph)
        # Any backward pass gets one, since all of cuDNN's plans may fail on very negative scores.
        count, promise = (_MOST_CANDIDATES, _PROMISE) if _is_promising(graph) else (1, _LAST_RESORT)
        for place, found in zip(range(count), programs(graph, context.bench.gpu(), context.options.tf32)):
            yield Candidate(found, promise * _EACH_PLACE**place)


SOURCE = Attention()
