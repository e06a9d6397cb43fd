"""A recipe: a Program without its shapes, from which its source can make it again."""

import math
import re
from typing import Any, NamedTuple

from .steps import CudnnStep, Program

_NUMBER = re.compile(r"\d+")


class Recipe(NamedTuple):
    source: str
    version: int  # of the source
    variant: str
    engine: int | None  # None if the program has no step of cuDNN's
    knobs: dict[str, Any]
    listed: bool = False  # whether cuDNN listed these engine and knobs, or there are none. Others may crash elsewhere

    @classmethod
    def of(cls, program: Program, version: int, listed: bool = False) -> "Recipe":
        engine, knobs = program.cudnn_step[:2] if program.uses_cudnn else (None, ())
        return cls(program.source, version, program.variant, engine, dict(knobs), listed or engine is None)

    def is_like(self, other: "Recipe") -> bool:
        return self._replace(version=0, listed=False) == other._replace(version=0, listed=False)

    def distance(self, variant: str) -> float:
        """How far a variant is from this one. Its numbers may follow the sizes, but its words must be the same."""
        if _NUMBER.sub("", variant) != _NUMBER.sub("", self.variant):
            return math.inf
        pairs = zip(_NUMBER.findall(variant), _NUMBER.findall(self.variant))
        return sum(abs(math.log((1 + int(one)) / (1 + int(other)))) for one, other in pairs)

    def applied_to(self, program: Program) -> Program:
        """The program, on this recipe's engine and knobs."""
        return program if self.engine is None else program.with_plan(CudnnStep.of(self.engine, self.knobs))
