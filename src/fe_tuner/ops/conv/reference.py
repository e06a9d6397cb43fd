"""Convolution passes in float64, each as one matrix product per group over a sample of its outputs."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..missing_data import Gap
from ..product_reference import expected_of_sums, fill_product, gaps_in_the_first_factor
from ..sampling import (
    SAMPLE_ELEMENTS,
    Axis,
    Expected,
    Memory,
    Region,
    count,
    grouped_product,
    mesh,
    sample,
    split,
    whole,
)
from .graph import Convolution

_MOST_BORDER_TERMS = 2**25  # for one sample and one group. Under a huge filter, every output is a border of its own


class _Dimension(NamedTuple):
    """How one spatial dimension ties image pixels, filter taps and response positions together."""

    pixels: int
    taps: int
    positions: int
    stride: int
    padding: tuple[int, int]
    dilation: int

    def pixel(self, position: Axis, tap: Axis) -> Axis:
        return position * self.stride - self.padding[0] + tap * self.dilation

    def position(self, pixel: Axis, tap: Axis) -> Axis:
        position, rest = np.divmod(pixel + self.padding[0] - tap * self.dilation, self.stride)
        return np.where(rest == 0, position, -1)

    def borders(self, of_image: bool, most: int) -> list[int]:
        """The first and the last output that meets each distinct set of taps, or `most` of those, evenly spread."""
        size, other, reach = (
            (self.pixels, self.positions, self.position) if of_image else (self.positions, self.pixels, self.pixel)
        )
        near = min(size, self.taps * self.dilation + 2 * self.stride + sum(self.padding))
        outputs = np.union1d(np.arange(near), np.arange(size - near, size))
        reached = reach(outputs[:, None], np.arange(self.taps))
        kinds = [(row.tobytes(), int(output)) for output, row in zip(outputs, (reached >= 0) & (reached < other))]
        found = sorted({*dict(kinds).values(), *dict(reversed(kinds)).values()})
        return [found[round(place)] for place in np.linspace(0, len(found) - 1, min(most, len(found)))]


def _dimensions(graph: Convolution) -> list[_Dimension]:
    sizes = (graph.image_shape[2:], graph.filter_shape[2:], graph.response_shape[2:])
    return [_Dimension(*fields) for fields in zip(*sizes, graph.stride, graph.padding, graph.dilation)]


def _reached(graph: Convolution, place: Sequence[int]) -> list[Axis]:
    """The outputs that depend on one element of the first input, as indices along each of their dimensions."""
    (sample, channel, *spatial), result = place, graph.result
    group, own = divmod(channel, graph.factors[0].shape[1] // graph.groups)
    members = graph.filters if graph.op in ("conv", "conv_wgrad") else graph.channels
    found = [np.array([sample]), group * members + np.arange(members)]
    if graph.op == "conv_wgrad":
        found = [found[1], np.array([own])]
    for dimension, index, size in zip(_dimensions(graph), np.array(spatial), result.shape[2:]):
        taps = np.arange(dimension.taps)
        if graph.op == "conv_wgrad":
            positions = dimension.position(index, taps)
            found.append(taps[(positions >= 0) & (positions < dimension.positions)])
        else:
            outputs = dimension.position(index, taps) if graph.op == "conv" else dimension.pixel(index, taps)
            found.append(outputs[(outputs >= 0) & (outputs < size)])
    return found


def fill_inputs(graph: Convolution, memory: Memory, hard: bool) -> None:
    fill_product(graph, memory)


def expected(graph: Convolution, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    sampled = (_filter_gradient if graph.op == "conv_wgrad" else _filtered)(graph, memory, region)
    return expected_of_sums(graph, memory, tf32, sampled)


def gaps(graph: Convolution, memory: Memory) -> Iterable[Gap]:
    return gaps_in_the_first_factor(graph, functools.partial(_reached, graph))


def _filtered(graph: Convolution, memory: Memory, region: Region | None) -> tuple[tuple[Axis, ...], Any]:
    """The forward pass, or its transpose: every output channel, at a sample of places."""
    (source, weights), result = graph.factors, graph.result
    forward, dimensions = graph.op == "conv", _dimensions(graph)
    summed, produced = source.shape[1] // graph.groups, result.shape[1] // graph.groups
    most_borders = int((_MOST_BORDER_TERMS / graph.sum_length) ** (1 / len(dimensions)))
    groups, *places = sample(
        [graph.groups, result.shape[0], *result.shape[2:]],
        SAMPLE_ELEMENTS // max(graph.sum_length, 4 * produced),
        [[], [], *(dimension.borders(not forward, most_borders) for dimension in dimensions)],
    )
    inner, columns = whole([summed, *weights.shape[2:]]), whole([produced])
    if region:
        (groups, *columns), places = split(region.axes[1], produced), [region.axes[0], *region.axes[2:]]

    def read_source(group: Axis, place: list[Axis], term: list[Axis]) -> Any:
        reach = _Dimension.pixel if forward else _Dimension.position
        return memory.read(source, place[0], group * summed + term[0], *map(reach, dimensions, place[1:], term[1:]))

    def read_weights(group: Axis, term: list[Axis], column: list[Axis]) -> Any:
        if forward:
            return memory.read(weights, group * produced + column[0], *term)
        return memory.read(weights, group * summed + term[0], column[0], *term[1:])

    [group], [batch, *spatial], [channel] = mesh([groups], places, columns)
    indices = (batch, group * produced + channel, *spatial)
    return indices, grouped_product(groups, places, inner, columns, read_source, read_weights)


def _filter_gradient(graph: Convolution, memory: Memory, region: Region | None) -> tuple[tuple[Axis, ...], Any]:
    """Whole sums over the batch and the positions, for a sample of filters, channels and taps."""
    image, weights, response = graph.tensors
    filters, channels, dimensions = graph.filters, graph.channels, _dimensions(graph)
    most = SAMPLE_ELEMENTS // graph.sum_length
    groups, *columns = sample([graph.groups, *weights.shape[1:]], most)
    rows = sample([filters], min(max(16, most // len(groups)), SAMPLE_ELEMENTS // (4 * count([groups, *columns]))))
    if region:
        (groups, *rows), columns = split(region.axes[0], filters), region.axes[1:]
    inner = whole([response.shape[0], *response.shape[2:]])

    def read_response(group: Axis, row: list[Axis], term: list[Axis]) -> Any:
        return memory.read(response, term[0], group * filters + row[0], *term[1:])

    def read_image(group: Axis, term: list[Axis], column: list[Axis]) -> Any:
        pixels = map(_Dimension.pixel, dimensions, term[1:], column[1:])
        return memory.read(image, term[0], group * channels + column[0], *pixels)

    [group], [row], column = mesh([groups], rows, columns)
    return (group * filters + row, *column), grouped_product(groups, rows, inner, columns, read_response, read_image)
