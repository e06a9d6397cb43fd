"""The settings of engines that compile at run time, in batches that fill the compiling processes.

Such engines are seldom listed, and often the fastest for small convolutions. Each plan takes
about a second, so only a few dozen can be tried.
"""

import math
from collections.abc import Iterator

from ..fusion import to_cudnn
from ..ops import Graph
from ..ops.product import Product
from ..program import CudnnStep, Program
from ..search.bench import Engine, Knob
from ..search.options import Options
from ..search.source import Context, Source
from . import knobs

_HOPELESS = 1.5  # times the best so far, after two batches
_SMS, _TILE, _SHORTEST_SPLIT = 128, 96, 1536  # for a first guess at split-K


class CompiledEngines(Source):
    name, version, compiles = "compiled engines", 1, True

    def applies(self, graph: object, options: Options) -> bool:
        return options.search == "deep"

    def refinements(self, context: Context) -> Iterator[list[Program]]:
        """Batches for the fastest variant so far."""
        leaders = context.history.fastest(1, (program for program in context.history.timed if program.uses_cudnn))
        if not leaders and isinstance(context.graph, Product) and not to_cudnn.is_safe(context.graph.epilogue):
            return
        leader = leaders[0] if leaders else Program.plain(context.graph, CudnnStep(0))
        engines = context.bench.engines(leader.cudnn_step.graph)
        # The leader's own engine, then the newest: cuDNN numbers engines as it adds them.
        for engine in sorted(engines, key=lambda engine: (engine.number != leader.cudnn_step.engine, -engine.number)):
            if engine.compiled and any(knob.most > knob.least and not knobs.is_count(knob) for knob in engine.knobs):
                yield from _batches(context, leader, engine)


def _batches(context: Context, variant: Program, engine: Engine) -> Iterator[list[Program]]:
    """Batches of the engine's untried kernels, with other split counts for the best two so far."""
    history, size = context.history, context.bench.compilers()
    if context.graph.op.startswith("sdpa"):
        size *= 3  # most of attention's settings are refused at once
    count = next((knob for knob in engine.knobs if knobs.is_count(knob)), None)
    start = {count.name: min(count.most, _likely_split(variant.cudnn_step.graph or context.graph))} if count else {}
    # cuDNN numbers its kernels as it adds them, so the newest come first.
    choices = [(k.name, value) for k in engine.knobs if k is not count for value in knobs.values(k, k.most)]
    tried: list[Program] = []
    for turn in range(len(choices) + 1):
        leaders = history.fastest(2, tried)
        if (
            turn >= 2
            and leaders
            and history.time_us(leaders[0]) > _HOPELESS * min(map(history.time_us, history.trials))
        ):
            return
        batch = [p for p in _other_counts(leaders, count) if p not in tried][: size * 2 // 3] if count else []
        if leaders:
            start = {name: dict(leaders[0].cudnn_step.knobs)[name] for name in start}
        while choices and len(batch) < size:
            name, value = choices.pop(0)
            batch.append(variant.with_plan(CudnnStep.of(engine.number, start | {name: value})))
        if not batch:
            return
        tried += batch
        yield batch


def _other_counts(leaders: list[Program], count: Knob) -> Iterator[Program]:
    for ratio in (2, 0.5, 4, 1.5, 0.25, 0.75):
        for program in leaders:
            value = round(dict(program.cudnn_step.knobs)[count.name] * ratio)
            if count.least <= value <= count.most:
                yield program.with_plan(knobs.changed(program.cudnn_step, **{count.name: value}))


def _likely_split(graph: Graph) -> int:
    """A split-K count that gives every SM a tile of the output, while each piece of the sum stays long."""
    rows, columns, depth = graph.product_sizes
    tiles = math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    pieces = max(1, min(_SMS // tiles, depth // _SHORTEST_SPLIT))
    return 1 << (pieces.bit_length() - 1)  # some engines refuse other counts


SOURCE = CompiledEngines()
