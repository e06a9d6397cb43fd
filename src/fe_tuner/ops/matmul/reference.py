"""A sample of a matrix product in float64."""

import math
from typing import Any

from ..sampling import SAMPLE_ELEMENTS, Axis, Memory, Region, count, grouped_product, mesh, sample, whole
from ..tensor import Tensor
from .graph import Matmul


def sampled_sums(graph: Matmul, memory: Memory, region: Region | None) -> tuple[tuple[Any, ...], tuple[Any, Any]]:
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
