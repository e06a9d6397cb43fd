"""Chooses a search's random inputs so that a prologue is finite on all of them, and errors show through it."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ...fusion.epilogue import Epilogue
from ...fusion.to_float64 import Bounded, bounded_outputs, outputs_of
from ..tensor import DTYPES


class Normal(NamedTuple):
    mean: float
    deviation: float


class Draws(NamedTuple):
    x: Normal
    operands: Normal
    size: float  # of the prologue's values


_STANDARD, _POSITIVE, _NEGATIVE = Normal(0, 1), Normal(1, 1 / 8), Normal(-1, 1 / 8)
_FOR_X = (_STANDARD, _POSITIVE, _NEGATIVE, *(Normal(0, size) for size in (1 / 8, 8, 1 / 64, 64, 1000)), Normal(64, 8))
_FURTHEST = 6  # deviations from the mean, which no draw passes
_COUNT = 4096
_HIGHEST_PEAK = 1000  # times the size, so that no sum overflows
_SMALL_ERROR, _MOST_MAGNIFIED, _ENOUGH = 0.01, 32, 0.25


@functools.lru_cache(maxsize=256)
def suitable_draws(prologue: Epilogue, dtype: str) -> Draws | None:
    """The first that suits the prologue well, or else the best. None if it is finite on none.

    One value that is not finite would spoil every sum that it is in, and the check's scale with them.
    """
    rated = []
    for x, operands in itertools.product(_FOR_X, (_STANDARD, _POSITIVE)):
        if found := _rated(prologue, dtype, x, operands):
            rated.append(found)
    return max(rated, key=lambda each: each[0])[1] if rated else None


@np.errstate(all="ignore")
def _rated(prologue: Epilogue, dtype: str, x: Normal, operands: Normal) -> tuple[tuple[float, ...], Draws] | None:
    """How well they suit it: whether its poles are far, how much of x shows, and whether float32 is exact enough."""
    random, shape = np.random.default_rng(0), (1 + len(prologue.operands), _COUNT)
    usual, wide = random.normal(size=shape), random.uniform(-_FURTHEST, _FURTHEST, shape)
    wide[:, ::2] = np.round(wide[:, ::2] * 2) / 2  # poles tend to lie at round numbers

    def inputs(draws: np.ndarray) -> tuple[Bounded, dict[str, np.ndarray]]:
        core, others = x.mean + x.deviation * draws[0], operands.mean + operands.deviation * draws[1:]
        return Bounded(core, abs(core) + x.deviation), dict(zip((each.name for each in prologue.operands), others))

    [extremes] = bounded_outputs(prologue, np, *inputs(wide), _SMALL_ERROR)
    core, others = inputs(usual)
    [(values, scale)] = bounded_outputs(prologue, np, core, others, _SMALL_ERROR)
    size, peak = float(np.mean(values**2) ** 0.5), abs(extremes.values).max()
    if not (size >= DTYPES[dtype].smallest_normal and peak < min(_HIGHEST_PEAK * size, DTYPES[dtype].largest / 2)):
        return None
    [of_other_x] = outputs_of(prologue, np, core.values[::-1], others)
    telling = min(_ENOUGH, float(np.mean(abs(values - of_other_x) > size / 10)))
    rating = np.isfinite(extremes.scale).all(), telling, scale.mean() < _MOST_MAGNIFIED * size
    return tuple(map(float, rating)), Draws(x, operands, size)
