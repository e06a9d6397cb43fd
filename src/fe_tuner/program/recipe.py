"""A recipe: a Program without its shapes, from which its source can make it again."""

from typing import Any, NamedTuple

from .steps import CudnnStep, Program


class Recipe(NamedTuple):
    source: str
    version: int  # of the source; 0 in an entry that was stored without a recipe
    variant: str
    engine: int | None  # None if the program has no step of cuDNN's
    knobs: dict[str, Any]

    @classmethod
    def of(cls, program: Program, version: int) -> "Recipe":
        engine, knobs = program.cudnn_step[:2] if program.uses_cudnn else (None, ())
        return cls(program.source, version, program.variant, engine, dict(knobs))

    def applied_to(self, program: Program) -> Program:
        """The program, on this recipe's engine and knobs."""
        return program if self.engine is None else program.with_plan(CudnnStep.of(self.engine, self.knobs))
