"""Which plans to compile, in waves that fill the compiling processes.

Engines that compile at run time are seldom listed, and often the fastest for small convolutions. Each plan takes
about a second, so only a few dozen can be tried.
"""

import math
from collections.abc import Callable, Iterator

from ..forms.program import CudnnStep, Program
from ..ops import Graph
from . import knobs
from .bench import Engine, Knob
from .ledger import Ledger

_HOPELESS = 1.5  # times the best so far, after two waves
_SMS, _TILE, _SHORTEST_SPLIT = 128, 96, 1536  # for a first guess at split-K


def waves(
    ledger: Ledger, graph: Graph, form: Program, engines: list[Engine], size: int, best_us: Callable[[], float]
) -> Iterator[list[Program]]:
    """Resume it when the last wave has been timed."""
    for engine in engines:
        count = next((knob for knob in engine.knobs if knobs.is_count(knob)), None)
        start = {count.name: min(count.most, _likely_split(form.cudnn_step.graph or graph))} if count else {}
        # cuDNN numbers its kernels as it adds them, so the newest come first.
        choices = [(k.name, value) for k in engine.knobs if k is not count for value in knobs.values(k, k.most)]
        tried: list[Program] = []
        for turn in range(len(choices) + 1):
            leaders = sorted((p for p in tried if p in ledger.trials), key=ledger.time_us)[:2]
            leaders = [program for program in leaders if ledger.time_us(program) < math.inf]
            if turn >= 2 and leaders and ledger.time_us(leaders[0]) > _HOPELESS * best_us():
                break
            wave = [p for p in _other_counts(leaders, count) if p not in tried][: size * 2 // 3]
            start = {name: dict(leaders[0].cudnn_step.knobs)[name] for name in start} if leaders else start
            while choices and len(wave) < size:
                name, value = choices.pop(0)
                wave.append(form.with_plan(CudnnStep.of(engine.number, start | {name: value})))
            if not wave:
                break
            tried += wave
            yield wave


def _other_counts(leaders: list[Program], count: Knob | None) -> Iterator[Program]:
    for ratio in (2, 0.5, 4, 1.5, 0.25, 0.75) if count else ():
        for program in leaders:
            assert count
            value = round(dict(program.cudnn_step.knobs)[count.name] * ratio)
            if count.least <= value <= count.most:
                yield program.with_plan(knobs.changed(program.cudnn_step, **{count.name: value}))


def _likely_split(graph: Graph) -> int:
    """Enough pieces to give every SM a tile of the output, while each piece of the sum stays long."""
    rows, columns, depth = graph.product_sizes
    tiles = math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    pieces = max(1, min(_SMS // tiles, depth // _SHORTEST_SPLIT))
    return 1 << (pieces.bit_length() - 1)  # some engines refuse other counts
