"""Computes an epilogue in float64, with the size of the error that rounding explains."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .epilogue import CORE, Epilogue
from .evaluation import Target, applied, evaluate
from .expression import Call, fold
from .functions import FUNCTIONS


class Bounded(NamedTuple):
    """Values, each of which may be off by a tolerance times its `scale`. With no bound, that is not finite."""

    values: Any
    scale: Any


def _target(xp: Any) -> Target:
    def target(function: str, arguments: list[Any]) -> Any:
        compute = FUNCTIONS[function].float64
        return compute and compute(xp, *arguments)

    return target


@np.errstate(all="ignore")
def outputs_of(epilogue: Epilogue, xp: Any, core: Any, operands: Mapping[str, Any]) -> list[Any]:
    return evaluate(epilogue.outputs, {**operands, CORE: core}, _target(xp))


@np.errstate(all="ignore")
def bounded_outputs(epilogue: Epilogue, xp: Any, core: Bounded, operands: Mapping[str, Any], tolerance: float) -> Any:
    """A `Bounded` for each output. `xp` is NumPy or CuPy."""
    target = _target(xp)

    def leaf(term: str | float) -> Bounded:
        values = operands.get(term) if isinstance(term, str) else term
        return core if term == CORE else Bounded(values, abs(values))  # type: ignore[arg-type]

    def step(call: Call, arguments: list[Bounded]) -> Bounded:
        given = [each.values for each in arguments]
        values = applied(call.function, given, target)
        if call.function in ("+", "-"):  # which may cancel
            return Bounded(values, arguments[0].scale + arguments[1].scale)
        scale = abs(values)
        for place, (term, (own, own_scale)) in enumerate(zip(call.arguments, arguments)):
            if term != CORE and not isinstance(term, Call):  # operands and numbers are exact
                continue
            if call.function not in ("*", "/", "**"):  # kernels approximate functions, also where those are flat
                scale = xp.maximum(scale, own_scale)
            for sign in (tolerance, -tolerance) if FUNCTIONS[call.function].is_steep else ():
                moved = applied(call.function, [*given[:place], own + own_scale * sign, *given[place + 1 :]], target)
                scale = xp.maximum(scale, abs(moved - values) * (1 / tolerance))
            if _jumps_at_zero(call, place):
                scale = xp.where(abs(own) > own_scale * tolerance, scale, math.inf)
        return Bounded(values, scale)

    return fold(epilogue.outputs, leaf, step)


def _jumps_at_zero(call: Call, place: int) -> bool:
    is_positive_power = isinstance(call.arguments[-1], float) and call.arguments[-1] > 0
    return (call.function, place) in (("/", 1), ("where", 0)) or (
        (call.function, place) == ("**", 0) and not is_positive_power
    )


def keeps_an_infinity(epilogue: Epilogue) -> bool:
    """Whether the first output is not finite for one of the product's two infinities, whatever its operands' signs."""
    places = np.arange(2 ** len(epilogue.operands))[:, None]
    values = {operand.name: 1.0 - 2 * (places >> bit & 1) for bit, operand in enumerate(epilogue.operands)}
    found = outputs_of(epilogue, np, np.array([[math.inf, -math.inf]]), values)[0]
    return not np.isfinite(found).all(axis=1).any()
