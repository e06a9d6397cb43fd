"""Which settings of an engine to try next."""

from collections.abc import Iterator

from ..forms.program import CudnnStep
from .bench import Engine, Knob

_MOST_VALUES = 40  # a count with more is sampled


def is_count(knob: Knob) -> bool:
    """Such as split-K's, where near values behave alike. Other knobs choose among unrelated kernels."""
    return knob.most - knob.least > _MOST_VALUES and "SPLIT" in knob.name


def values(knob: Knob, current: int | None) -> list[int]:
    """Nearest to the current value first."""
    every = range(knob.least, knob.most + 1, max(1, knob.step))
    if not is_count(knob):
        chosen = set(every)
    else:
        ladder = {factor << shift for shift in range(12) for factor in (1, 3)}
        near = {round(current * ratio) + gap for ratio in (0.85, 1, 1.15) for gap in (-1, 0, 1)} if current else ()
        chosen = {value for value in ladder.union(near) if value in every}
    return sorted(chosen, key=lambda value: (abs(value - (current or 0)), value))


def changed(step: CudnnStep, **knobs: int) -> CudnnStep:
    return CudnnStep.of(step.engine, dict(step.knobs) | knobs)


def starting_points(engine: Engine, best: CudnnStep) -> Iterator[CudnnStep]:
    """For an engine that has not worked yet: its defaults, the leader's settings, and its counts turned up."""
    default = CudnnStep(engine.number)
    borrowed = changed(default, **{k.name: v for k in engine.knobs for name, v in best.knobs if name == k.name})
    yield from (default, borrowed)
    for knob in engine.knobs:
        if is_count(knob):
            yield from (changed(default, **{knob.name: value}) for value in (8, 64) if value <= knob.most)


def moves(engine: Engine, step: CudnnStep) -> list[list[CudnnStep]]:
    """Groups of neighbours: one knob changed at a time."""
    current = dict(step.knobs)
    return [
        [changed(step, **{knob.name: value}) for value in values(knob, current.get(knob.name))] for knob in engine.knobs
    ]
