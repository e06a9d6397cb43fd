"""The graph of a convolution pass."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...fusion.epilogue import Epilogue
from ..product import Product
from ..tensor import Tensor, is_fp8, packed

# All passes relate the same three tensors: an image, a filter, and the image's response to the filter.
# For each pass: their names, and the positions of its two inputs and its output among them.
_TENSORS = {
    "conv": (("x", "w", "y"), (0, 1, 2)),
    "conv_dgrad": (("dx", "w", "dy"), (2, 1, 0)),
    "conv_wgrad": (("x", "dw", "dy"), (0, 2, 1)),
    "conv_transpose": (("y", "w", "x"), (2, 1, 0)),
}


def is_classic(epilogue: Epilogue) -> bool:
    """Whether cuDNN has precompiled convolutions that end with it."""
    given = epilogue.arguments
    return {"bias"} <= given.keys() <= {"bias", "residual", "activation"} and given.get("activation") in (None, "relu")


@dataclass(frozen=True, repr=False)
class Convolution(Product):
    op: str
    image_shape: tuple[int, ...]
    filter_shape: tuple[int, ...]
    response_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    dtype: str
    layout: str
    output_padding: tuple[int, ...]
    epilogue: Epilogue
    out_dtype: str | None = None

    channel_axis = 1

    @property
    def memory_order(self) -> tuple[int, ...]:
        """The dimensions of each tensor, from the outermost to the innermost."""
        spatial = range(2, len(self.image_shape))
        return (0, *spatial, 1) if self.layout == "nhwc" else (0, 1, *spatial)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The image, the filter and the response."""
        shapes = (self.image_shape, self.filter_shape, self.response_shape)
        return tuple(
            packed(name, shape, (name == "y" and self.out_dtype) or self.dtype, self.memory_order)
            for name, shape in zip(_TENSORS[self.op][0], shapes)
        )

    @property
    def compiles_every_plan(self) -> bool:
        return is_fp8(self.dtype) or not (self.epilogue.is_empty or (self.op == "conv" and is_classic(self.epilogue)))

    @property
    def has_weights(self) -> bool:
        return self.op != "conv_wgrad"

    @property
    def channels(self) -> int:
        """The image's channels in one group."""
        return self.filter_shape[1]

    @property
    def filters(self) -> int:
        """The filters in one group."""
        return self.filter_shape[0] // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.channels == 1

    @property
    def multiplies_zeros(self) -> bool:
        """Whether a kernel may take zeros for pixels that its input lacks: padding, or between a transpose's taps."""
        return self.op != "conv" or set(self.padding) != {(0, 0)}

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        taps, (first, second, *rest) = math.prod(self.filter_shape[2:]), self.result.shape
        if self.op == "conv_wgrad":
            return first, second * taps, math.prod(self.response_shape) // first
        return first * math.prod(rest), second, taps * (self.channels if self.op == "conv" else self.filters)

    @property
    def multiplies(self) -> int:
        return math.prod(self.response_shape) * math.prod(self.filter_shape[1:])

    @property
    def factors(self) -> tuple[Tensor, ...]:
        return tuple(self.tensors[position] for position in _TENSORS[self.op][1][:2])

    @property
    def result(self) -> Tensor:
        return self.tensors[_TENSORS[self.op][1][2]]

    @property
    def arguments(self) -> dict[str, Any]:
        x = self.response_shape if self.op == "conv_transpose" else self.image_shape
        values: dict[str, Any] = {"x": list(x), "w": list(self.filter_shape)}
        if set(self.stride) != {1}:
            values["stride"] = list(self.stride)
        if set(self.padding) != {(0, 0)}:
            values["padding"] = [before if before == after else [before, after] for before, after in self.padding]
        if set(self.dilation) != {1}:
            values["dilation"] = list(self.dilation)
        if any(self.output_padding):
            values["output_padding"] = list(self.output_padding)
        if self.groups != 1:
            values["groups"] = self.groups
        return values | self.shared_arguments

    def operand_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        shape, strides = list(tensor.shape), list(tensor.strides)
        if len(shape) == 3:  # cuDNN has no 1-D engines, so it sees an image of height 1
            shape.insert(2, 1)
            strides.insert(2, shape[3] * strides[2])
        return shape, strides

    def lower_product(self, pygraph: Any, first: Any, second: Any) -> Any:
        zero, one = ([0], [1]) if len(self.stride) == 1 else ([], [])  # for the height of a 1-D image
        geometry = {
            "pre_padding": zero + [before for before, _ in self.padding],
            "post_padding": zero + [after for _, after in self.padding],
            "stride": one + list(self.stride),
            "dilation": one + list(self.dilation),
        }
        if self.op == "conv":
            return pygraph.conv_fprop(image=first, weight=second, **geometry)
        if self.op == "conv_wgrad":
            return pygraph.conv_wgrad(image=first, loss=second, **geometry)
        return pygraph.conv_dgrad(loss=first, filter=second, **geometry)
