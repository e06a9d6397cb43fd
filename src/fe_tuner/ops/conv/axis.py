"""A convolution's spatial dimensions, as our own kernels take them."""

from typing import NamedTuple

from .graph import Convolution


class Axis(NamedTuple):
    inputs: int = 1
    taps: int = 1
    outputs: int = 1
    stride: int = 1
    padding: int = 0  # before the first input
    dilation: int = 1

    def patch(self, outputs: int) -> int:
        """How many inputs a run of outputs needs. With one tap, those between are left out."""
        return outputs if self.taps == 1 else (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def flipped(self) -> "Axis":
        """With stride 1, the axis that leads back from the outputs to the inputs, if the taps are taken in reverse."""
        padding = (self.taps - 1) * self.dilation - self.padding
        return self._replace(inputs=self.outputs, outputs=self.inputs, padding=padding)

    def evened(self, most: int) -> int:
        """The shortest run that covers the outputs in as few runs as one of `most` does."""
        return -(-self.outputs // -(-self.outputs // most))


def spatial_axes(graph: Convolution, transposed: bool = False) -> list[Axis]:
    """Depth, height and width. If `transposed`, the inputs are the response."""
    sizes = [shape[2:] for shape in (graph.image_shape, graph.filter_shape, graph.response_shape)]
    before = [before for before, _ in graph.padding]
    own = list(map(Axis, *sizes[:: -1 if transposed else 1], graph.stride, before, graph.dilation))
    return [Axis()] * (3 - len(own)) + own
