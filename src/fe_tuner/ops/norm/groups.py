"""Which elements of a norm's input share their statistics. Both passes of a norm have this geometry."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..graph import Graph
from ..tensor import Tensor, packed, widest_vector


@dataclass(frozen=True, repr=False)
class Grouped(Graph):
    """A batch norm has `groups=None`: each channel is then a group, and takes in the whole batch."""

    x: tuple[int, ...]
    groups: int | None
    affine: bool
    dtype: str
    layout: str
    affine_dtype: str | None  # "float32", if the result is narrower

    @property
    def has_forms(self) -> bool:
        return False

    @property
    def can_use_tf32(self) -> bool:
        return False

    @property
    def kind(self) -> str:
        return "group_norm" if self.groups else "batch_norm"

    @property
    def samples(self) -> int:
        """Those that have statistics of their own."""
        return self.x[0] if self.groups else 1

    @property
    def sample_groups(self) -> int:
        return self.groups or self.x[1]

    @property
    def group_channels(self) -> int:
        return self.x[1] // self.sample_groups

    @property
    def pixels(self) -> int:
        """Of one of the `samples`."""
        return math.prod(self.x) // (self.samples * self.x[1])

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        return self.samples * self.sample_groups, 1, self.group_channels * self.pixels

    def widest_vector(self, run: int) -> int:
        return widest_vector(self.dtype, run)

    def image(self, name: str) -> Tensor:
        return packed(name, self.x, self.dtype, (0, *range(2, len(self.x)), 1) if self.layout == "nhwc" else None)

    @cached_property
    def weights(self) -> tuple[Tensor, ...]:
        dtype = self.affine_dtype or self.dtype
        return tuple(packed(name, self.x[1:2], dtype) for name in ("weight", "bias") if self.affine)

    @cached_property
    def statistics(self) -> tuple[Tensor, ...]:
        """Each group's mean, and 1 / sqrt(variance + eps)."""
        shape = (self.x[0], self.groups) if self.groups else self.x[1:2]
        return packed("mean", shape, "float32"), packed("rstd", shape, "float32")

    def arguments_with(self, settings: dict[str, Any], last: dict[str, Any]) -> dict[str, Any]:
        """A builder's arguments, with a pass's own. `settings` are left out where they are false."""
        settings = {"groups": self.groups, **settings, "affine_dtype": self.affine_dtype}
        given = {name: value for name, value in settings.items() if value} | ({} if self.affine else {"affine": False})
        return {"x": list(self.x), **given, **last, "dtype": self.dtype, "layout": self.layout}
