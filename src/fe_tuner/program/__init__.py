"""What every candidate is: steps and temporaries, and the recipe for them."""

from .choice import Choice
from .framing import framed
from .recipe import Recipe
from .steps import CudnnStep, Program

__all__ = ["Choice", "CudnnStep", "Program", "Recipe", "framed"]
