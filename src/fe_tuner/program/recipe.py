"""A recipe: a Program without its shapes, from which its source can make it again."""

import math
from typing import Any, NamedTuple

from .choice import Choice, choices_from_json
from .steps import CudnnStep, Program


class Recipe(NamedTuple):
    source: str
    version: int  # of the source
    variant: tuple[Choice, ...]
    engine: int | None  # None if the program has no step of cuDNN's
    knobs: dict[str, Any]
    listed: bool = False  # whether cuDNN listed these engine and knobs, or there are none. Others may crash elsewhere

    @classmethod
    def of(cls, program: Program, version: int, listed: bool = False) -> "Recipe":
        engine, knobs = program.cudnn_step[:2] if program.uses_cudnn else (None, ())
        return cls(program.source, version, program.variant, engine, dict(knobs), listed or engine is None)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Recipe":
        return cls(**data)._replace(variant=choices_from_json(data["variant"]))

    def is_like(self, other: "Recipe") -> bool:
        return self._replace(version=0, listed=False) == other._replace(version=0, listed=False)

    def distance(self, variant: tuple[Choice, ...]) -> float:
        """How far a variant's parameters are from this one's. Its choices must be of the same kinds."""
        return sum(map(Choice.distance, self.variant, variant)) if len(variant) == len(self.variant) else math.inf

    def applied_to(self, program: Program) -> Program:
        """The program, on this recipe's engine and knobs."""
        return program if self.engine is None else program.with_plan(CudnnStep.of(self.engine, self.knobs))
