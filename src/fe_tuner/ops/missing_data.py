"""Inputs with an Inf or NaN in them, and the outputs that it may reach. It must reach no others."""

import math
from typing import NamedTuple

from ..fusion.epilogue import Epilogue
from ..fusion.to_float64 import keeps_an_infinity
from .sampling import Axis
from .tensor import Tensor

_MANY = 32  # outputs, of which an Inf is sure to make one positive


class Gap(NamedTuple):
    """A value at every combination of `axes` in an input. In each output, those of `reached` depend on it."""

    value: float
    tensor: Tensor
    axes: list[Axis]
    reached: list[Axis]
    epilogue: Epilogue = Epilogue()
    channel_axis: int | None = None  # of `reached`, if some outputs have only channels

    def reached_in(self, output: Tensor) -> list[Axis]:
        if self.channel_axis is None or len(output.shape) > 1:
            return self.reached
        return [self.reached[self.channel_axis]]

    @property
    def dependents(self) -> int:
        return math.prod(map(len, self.reached))

    @property
    def fewest(self) -> int:
        """How many of them cannot be finite in the first output. A function may make a number of either Inf."""
        if self.epilogue.may_drop_nan:
            return 0
        if math.isnan(self.value) or self.epilogue.is_linear:
            return self.dependents
        return int(self.dependents >= _MANY and keeps_an_infinity(self.epilogue))
