"""A sample of a matrix product in float64."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..missing_data import Gap
from ..product_reference import expected_of_sums, fill_product, gaps_in_the_first_factor
from ..sampling import SAMPLE_ELEMENTS, Axis, Expected, Memory, Region, count, grouped_product, mesh, sample, whole
from ..tensor import Tensor
from .graph import Matmul


def fill_inputs(graph: Matmul, memory: Memory, hard: bool) -> None:
    fill_product(graph, memory)


def expected(graph: Matmul, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    return expected_of_sums(graph, memory, tf32, _sums(graph, memory, region))


def gaps(graph: Matmul, memory: Memory) -> Iterable[Gap]:
    return gaps_in_the_first_factor(graph, lambda place: [*np.array(place[:-1])[:, None], np.arange(graph.b[-1])])


def _sums(graph: Matmul, memory: Memory, region: Region | None) -> tuple[tuple[Any, ...], tuple[Any, Any]]:
    most = SAMPLE_ELEMENTS // graph.sum_length
    batches, columns = sample([math.prod(graph.a[:-2]), graph.b[-1]], most)
    rows = sample([graph.a[-2]], min(most // len(batches), SAMPLE_ELEMENTS // (4 * count([batches, columns]))))
    if region:
        batches, rows, columns = (region.axes[0] if len(graph.a) == 3 else batches), region.axes[-2:-1], region.axes[-1]

    def reader(tensor: Tensor) -> Any:
        def read(batch: Axis, row: list[Axis], column: list[Axis]) -> Any:
            return memory.read(tensor, *(batch, row[0] + 0 * batch, column[0])[-len(tensor.shape) :])

        return read

    [batch], [row], [column] = mesh([batches], rows, [columns])
    sums = grouped_product(batches, rows, whole([graph.sum_length]), [columns], *map(reader, graph.factors))
    return (batch, row, column)[-len(graph.a) :], sums
