"""What the rules for convolutions share.

All passes of a convolution relate an image, a filter and a response, so a rule describes once how each of the three
is re-indexed, and gets a form for whichever pass the graph is.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...errors import ArgumentError
from ...ops import BUILDERS
from ...ops.conv.graph import Convolution
from ...program import Choice
from .form import Form, connect
from .remap import Index, Side, index

_TENSOR_CORE_BYTES = 16  # a pixel's channels must fill a multiple of this
_CHANNELS_LAST = Choice.of("channels_last", "channels last")
_TURNED_ROUND = Choice.of("turn_round", "as a forward convolution")


class Dimension(NamedTuple):
    """One spatial dimension of the inner convolution."""

    pixel: Index
    tap: Index
    position: Index
    pixels: int
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1


class Reindexing(NamedTuple):
    choices: tuple[Choice, ...]
    axes: dict[str, int]
    # How the axes index the original's tensors.
    image: list[Index]
    filter: list[Index]
    response: list[Index]
    # The inner convolution.
    dimensions: list[Dimension]
    batch: tuple[str, ...] = ("n",)
    groups: tuple[str, ...] = ("g",)
    channels: tuple[str, ...] = ("c",)
    filters: tuple[str, ...] = ("k",)
    layout: str = "nhwc"
    spreads_nonfinite: bool = False  # whether the filter gains zeros
    pads_response: bool = False  # whether the response does

    def with_dimension(
        self, number: int, inner: Dimension, image: Index, filter: Index, response: Index
    ) -> "Reindexing":
        def put(indices: list[Index], item: Index) -> list[Index]:
            return [*indices[: 2 + number], item, *indices[3 + number :]]

        return self._replace(
            image=put(self.image, image),
            filter=put(self.filter, filter),
            response=put(self.response, response),
            dimensions=[*self.dimensions[:number], inner, *self.dimensions[number + 1 :]],
        )

    def with_channels(self, pixel: str, position: str) -> "Reindexing":
        """Move an axis of the image into the channels, and one of the response into the filters."""
        return self._replace(channels=(*self.channels[:-1], pixel, "c"), filters=(*self.filters[:-1], position, "k"))

    def with_axes(self, **sizes: int) -> "Reindexing":
        return self._replace(axes=self.axes | sizes)


def unchanged(graph: Convolution, *choices: Choice) -> Reindexing:
    """The identity, from which rules start. Spatial dimension d has the axes h{d} (pixel), r{d} (tap) and p{d}."""
    axes = {"n": graph.image_shape[0], "g": graph.groups, "c": graph.channels, "k": graph.filters}
    dimensions = []
    for d, geometry in enumerate(zip(graph.stride, graph.padding, graph.dilation)):
        sizes = (shape[2 + d] for shape in (graph.image_shape, graph.filter_shape, graph.response_shape))
        axes |= dict(zip((f"h{d}", f"r{d}", f"p{d}"), sizes))
        dimensions.append(Dimension(index(f"h{d}"), index(f"r{d}"), index(f"p{d}"), axes[f"h{d}"], *geometry))
    return Reindexing(
        choices,
        axes,
        [index("n"), index("g", "c"), *(dimension.pixel for dimension in dimensions)],
        [index("g", "k"), index("c"), *(dimension.tap for dimension in dimensions)],
        [index("n"), index("g", "k"), *(dimension.position for dimension in dimensions)],
        dimensions,
    )


def folding(factor: int) -> Choice:
    return Choice.of("fold_width", "width folded by {factor}", factor=factor)


def tensor_core_width(graph: Convolution) -> int:
    return _TENSOR_CORE_BYTES // graph.inputs[0].itemsize


def forms_of(graph: Convolution, reindexing: Reindexing, width: int | None = None) -> Iterator[Form]:
    """The form, with its channels padded to a multiple of `width`. A data gradient also comes as a forward pass."""
    op = "conv_dgrad" if graph.op == "conv_transpose" else graph.op
    groups, channels, filters = (
        index(*names).count(reindexing.axes) for names in (reindexing.groups, reindexing.channels, reindexing.filters)
    )
    width = 1 if groups > 1 else width or tensor_core_width(graph)
    padded = -(-channels // width) * width, -(-filters // width) * width
    choices = [*reindexing.choices, *[_CHANNELS_LAST] * (reindexing.layout != graph.layout)]
    if padded != (channels, filters):
        choices.append(Choice.of("pad_channels", "channels padded to a multiple of {width}", width=width))
    try:
        yield _form(graph, reindexing, op, padded, choices)
        if op == "conv_dgrad" and (turned := _turned_round(reindexing)):
            yield _form(graph, turned, "conv", padded[::-1], [*choices, _TURNED_ROUND])
    except ArgumentError:  # the inner convolution is beyond the builder's limits
        return


def _turned_round(reindexing: Reindexing) -> Reindexing | None:
    """A data gradient at stride 1 as a convolution from the response to the image, with the filter flipped."""
    dimensions = []
    for old in reindexing.dimensions:
        taps = old.tap.count(reindexing.axes)
        reach = (taps - 1) * old.dilation
        if old.stride > 1 or max(old.padding) > reach:
            return None
        flipped = old.tap._replace(step=-1, offset=taps - 1)
        padding = (reach - old.padding[0], reach - old.padding[1])
        positions = old.pixels + sum(old.padding) - reach
        dimensions.append(Dimension(old.position, flipped, old.pixel, positions, 1, padding, old.dilation))
    return reindexing._replace(dimensions=dimensions, channels=reindexing.filters, filters=reindexing.channels)


def _form(graph: Convolution, reindexing: Reindexing, op: str, padded: Sequence[int], choices: list[Choice]) -> Form:
    axes, dimensions, (channels, filters) = reindexing.axes, reindexing.dimensions, padded
    batch, groups = (math.prod(axes[name] for name in names) for names in (reindexing.batch, reindexing.groups))
    inner = BUILDERS[op](
        (batch, groups * channels, *(dimension.pixels for dimension in dimensions)),
        (groups * filters, channels, *(dimension.tap.count(axes) for dimension in dimensions)),
        **{name: [getattr(dimension, name) for dimension in dimensions] for name in ("stride", "padding", "dilation")},
        groups=groups,
        dtype=graph.dtype,
        layout=reindexing.layout,
    )
    assert isinstance(inner, Convolution)
    inner_indices = (
        [index(*reindexing.batch), index(*reindexing.groups, *reindexing.channels), *(d.pixel for d in dimensions)],
        [index(*reindexing.groups, *reindexing.filters), index(*reindexing.channels), *(d.tap for d in dimensions)],
        [index(*reindexing.batch), index(*reindexing.groups, *reindexing.filters), *(d.position for d in dimensions)],
    )
    outer_indices = (reindexing.image, reindexing.filter, reindexing.response)
    sides = [
        {tensor.name: Side(tensor, tuple(indices)) for tensor, indices in zip(owner.tensors, all_indices)}
        for owner, all_indices in ((graph, outer_indices), (inner, inner_indices))
    ]
    pairs = [
        (sides[0][ours.name], sides[1][theirs.name])
        for ours, theirs in zip(graph.inputs + graph.outputs, inner.inputs + inner.outputs)
    ]
    form = connect(choices, inner, pairs, axes)
    if op == "conv_wgrad":  # the gradient of a filter's added zeros is dropped, so only zeros added to dy do harm
        return form._replace(spreads_nonfinite=reindexing.pads_response)
    return form._replace(spreads_nonfinite=reindexing.spreads_nonfinite, merged_groups=graph.groups // groups)


def folded(reindexing: Reindexing, number: int, factor: int, pad_in_copy: bool) -> Reindexing:
    """Treat `factor` neighbouring positions, and the `factor * stride` pixels under them, as one of more channels.

    The stride becomes 1. If the image is copied anyway, its padding can go into the copy, which saves taps.
    """
    old, axes = reindexing.dimensions[number], reindexing.axes
    h, r, p, u, j = (f"{letter}{number}" for letter in "hrpuj")
    block, positions = factor * old.stride, -(-axes[p] // factor)
    before = 0 if pad_in_copy else -(-old.padding[0] // block)
    lead = 0 if pad_in_copy else before * block - old.padding[0]  # unused pixels ahead of the first tap
    taps = -(-(lead + old.stride * (factor - 1) + axes[r]) // block)
    pixels = positions + taps - 1 if pad_in_copy else -(-old.pixels // block)
    taps = max(taps, pixels + before - positions + 1)  # so that no pixel is left over
    after = positions + taps - 1 - pixels - before
    result = reindexing.with_axes(**{h: pixels, r: taps, p: positions, u: block, j: factor}).with_dimension(
        number,
        old._replace(pixels=pixels, stride=1, padding=(before, after), dilation=1),
        image=index(h, u, offset=-old.padding[0] if pad_in_copy else 0),
        filter=index(r, u, offset=-lead, **{j: -old.stride}),
        response=index(p, j),
    )
    return result.with_channels(u, j)._replace(
        spreads_nonfinite=result.spreads_nonfinite or taps * block > axes[r],
        pads_response=result.pads_response or positions * factor > axes[p],
    )
