"""What every candidate is: steps and temporaries, and the recipe for them."""

from .recipe import Recipe
from .steps import CudnnStep, Program

__all__ = ["CudnnStep", "Program", "Recipe"]
