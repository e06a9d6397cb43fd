"""Attention in float64, on a sample of sequences, heads and rows."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ..sampling import (
    BLOCK_ELEMENTS,
    SAMPLE_ELEMENTS,
    Axis,
    Expected,
    Memory,
    Region,
    blocks,
    count,
    expected_sums,
    read_integers,
    read_scale,
    sample,
    tolerance,
    whole,
)
from ..tensor import DTYPES
from .graph import Attention
from .kernels import PROBABILITY_SCALE

_TILE = 64  # kernels work in tiles of a multiple of this many rows
_FP8_ROUNDINGS = 2.5  # the usual allowance would be a third of the result
_NOWHERE = -1  # an index that reads as zero, and is not written

Rows = tuple[Axis, Axis, Axis]  # sequences, heads and positions


class _Inputs:
    """The small inputs, on the host, and where they put each row of the large ones."""

    def __init__(self, graph: Attention, memory: Memory, tf32: bool = False) -> None:
        self.graph, self.memory, self.tf32 = graph, memory, tf32
        self.integers = {t.name: read_integers(memory, t) for t in graph.inputs if t.dtype == "int32"}
        self.scales = {t.name: read_scale(memory, t) for t in graph.inputs if t.role == "scale"}
        self.q_len, self.kv_len = self._lengths("q", graph.q[2]), self._lengths("kv", graph.k[2])
        self.kept = None
        if graph.dropout:  # which elements are dropped is cuDNN's own choice, and no part of the arithmetic
            self.kept = memory.dropout_mask(dataclasses.replace(graph, op="sdpa", bias_grad=False, dumps_dropout=True))

    def _lengths(self, side: str, longest: int) -> Axis:
        if f"{side}_offsets" in self.integers:
            return np.diff(self.integers[f"{side}_offsets"])
        return self.integers.get(f"{side}_len", np.full(self.graph.q[0], longest))

    def indices(self, name: str, rows: Rows, with_padding: bool = False) -> tuple[Axis, ...]:
        """Padding reads as zero unless it is asked for, so that nothing it holds can reach the result."""
        graph, (batch, head, position) = self.graph, rows
        real = position < (self.kv_len if name[-1] in "kv" else self.q_len)[batch]
        last = np.arange(graph.tensors[name].shape[-1])
        if name != "stats" and (offsets := graph.offsets_of(name)):
            return np.where(real, self.integers[offsets][batch] + position, _NOWHERE), head, last
        if graph.page_size and name in ("k", "v"):
            page = self.integers["page_table"][batch, position // graph.page_size]
            return np.where(real, page, _NOWHERE), head, position % graph.page_size, last
        return batch, head, np.where(real | with_padding, position, _NOWHERE), last


class _Block:
    """Some queries against some keys. Arrays are (sequence and group of heads, query head and row, ...)."""

    def __init__(self, inputs: _Inputs, batches: Axis, groups: Axis, queries: Axis, keys: Axis):
        self.inputs, self.graph, self.memory = inputs, inputs.graph, inputs.memory
        graph, xp = self.graph, self.memory.xp
        self.pairs = len(batches) * len(groups)
        sharing = graph.q[1] // graph.groups
        batch, group, member, query, _ = np.ix_(batches, groups, np.arange(sharing), queries, np.arange(1))
        head = group * sharing + member
        self.queries = (batch, head, query)
        self.keys, self.values = ((batch, group * kv[1] // graph.groups, keys[:, None]) for kv in (graph.k, graph.v))
        self._elements = (batch, head, query, keys)

        def by_row(values: Axis) -> Any:
            return xp.asarray((values + 0.0 * (batch + head + query)).reshape(self.pairs, -1, 1))

        q_len, kv_len, (before, after) = inputs.q_len[batch], inputs.kv_len[batch], graph.band
        own = query + (kv_len - q_len) * (graph.causal == "bottom_right")
        last = np.where(query < q_len, kv_len if after is None else np.minimum(kv_len, own + after + 1), 0)
        key = xp.asarray(keys.astype(np.float64))
        self.q, self.k = self.read("q", self.queries), self.read("k", self.keys)
        scores = self.q @ self.k.transpose(0, 2, 1) * graph.score_scale
        if graph.bias:
            scores = scores + self._per_score("bias")
        if graph.alibi:
            scores = scores + by_row(np.array(graph.alibi_slopes)[head]) * (key - by_row(own))
        if graph.mask:
            scores = xp.where(self._per_score("mask") > 0.0, scores, -np.inf)
        if before is not None:
            scores = xp.where(key < by_row(own - before), -np.inf, scores)
        self.scores = xp.where(key < by_row(last), scores, -np.inf)
        self.dropout: Any = 1.0
        if inputs.kept:
            self.dropout = xp.where(self._per_score("kept") > 0.0, 1 / (1 - graph.dropout), 0.0)

    def _per_score(self, name: str) -> Any:
        tensor = self.graph.tensors[name]
        indices = (index * (size > 1) for index, size in zip(self._elements, tensor.shape))
        return self.memory.read(tensor, *indices).reshape(self.pairs, -1, len(self._elements[3]))

    def read(self, name: str, rows: Rows) -> Any:
        tensor = self.graph.tensors[name]
        values = self.memory.read(tensor, *self.inputs.indices(name, rows)).reshape(self.pairs, -1, tensor.shape[-1])
        return values * self.inputs.scales.get(f"descale_{name}", 1.0)

    def softmax(self) -> tuple[Any, Any]:
        """The probabilities after dropout, and the statistics. A row with no keys gives zeros and -inf."""
        xp = self.memory.xp
        top = self.scores.max(axis=2, keepdims=True)
        weights = xp.exp(self.scores - xp.maximum(top, -1e300))
        total = xp.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
        return weights / total * self.dropout, top + xp.log(total)

    def gradients(self) -> tuple[Any, Any, Any, Any]:
        """The probabilities after dropout, the upstream gradient, the scores' gradient, and its uncancelled size."""
        xp = self.memory.xp
        probabilities = xp.exp(self.scores - xp.maximum(self.read("stats", self.queries), -1e300))
        do = self.read("do", self.queries)
        through_values = do @ self.read("v", self.values).transpose(0, 2, 1) * self.dropout
        through_sum = (do * self.read("o", self.queries)).sum(axis=2, keepdims=True)
        size = probabilities * (abs(through_values) + abs(through_sum))
        return probabilities * self.dropout, do, probabilities * (through_values - through_sum), size

    def tolerance(self, dtype: str, terms: int) -> float:
        """In float32, the rounding of the scores' own terms counts too, and it grows with their size."""
        if dtype != "float32":
            return tolerance(dtype, terms)
        squares = (self.q * self.q) @ (self.k * self.k).transpose(0, 2, 1)
        spread = float((squares**0.5).sum() / (1 + (squares > 0).sum())) * self.graph.score_scale
        return tolerance(dtype, terms, self.inputs.tf32) * (1 + spread)

    def product(self, name: str, rows: Rows, weights: Any, sizes: Any, values: Any) -> Expected:
        """An output that is weights @ values, where kernels round the weights to the graph's dtype."""
        graph, dtype = self.graph, DTYPES[self.graph.dtype]
        weight_scale, allowed = 1.0, self.tolerance(graph.dtype, values.shape[1])
        if graph.fp8:
            weight_scale = self.inputs.scales["scale_ds"] if name in ("dq", "dk") else PROBABILITY_SCALE
            allowed = _FP8_ROUNDINGS * dtype.rounding
        sizes = sizes + (sizes > 0) * (dtype.smallest_normal / weight_scale)
        indices = self.inputs.indices(name, rows, with_padding=True)
        expected = expected_sums(
            graph.tensors[name], indices, weights @ values, (sizes * sizes) @ (values * values), allowed
        )
        return expected.quantized(self.memory, graph.tensors[f"scale_{name}"]) if graph.fp8 else expected


def _sample_rows(graph: Attention, heads: int, lengths: Axis, longest: int, row_cost: int) -> list[Axis]:
    """Sequences, some of so many heads, and rows: the ends, and both sides of the first and the last tile's edge."""
    last_tile = (longest - 1) // _TILE * _TILE
    ends = (int(length) - 1 for length in lengths[[0, -1]])
    edges = [row for row in (1, _TILE - 1, _TILE, last_tile - 1, last_tile, *ends) if 0 <= row < longest]
    outer = sample((graph.q[0], heads), SAMPLE_ELEMENTS // (row_cost * max(graph.k[3], graph.v[3])))
    return [*outer, *sample([longest], SAMPLE_ELEMENTS // (row_cost * count(outer)), [edges])]


def _rows_in(inputs: _Inputs, region: Region, sharing: int) -> list[Axis]:
    """Sequences, sets of so many heads, and rows, which together cover the region."""
    first, heads, positions = region.axes[:3]
    if len(region.axes) == 3 and (offsets := inputs.graph.offsets_of(region.name)):
        starts, longest = inputs.integers[offsets][:-1], inputs.graph.logical_shape(region.name)[2]
        owners = np.searchsorted(starts, first, side="right") - 1
        first, positions = np.unique(owners), np.unique(np.minimum(first - starts[owners], longest - 1))
    return [first, np.unique(heads // sharing), positions]


def _query_sample(inputs: _Inputs, region: Region | None) -> _Block:
    graph = inputs.graph
    sharing = graph.q[1] // graph.groups
    if region:
        batches, groups, queries = _rows_in(inputs, region, sharing)
    else:
        row_cost = max(graph.k[2], graph.v[3]) * sharing
        batches, groups, queries = _sample_rows(graph, graph.groups, inputs.q_len, graph.q[2], row_cost)
    return _Block(inputs, batches, groups, queries, np.arange(graph.k[2]))


def forward(graph: Attention, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    block = _query_sample(_Inputs(graph, memory, tf32), region)
    rows, (probabilities, stats) = block.queries, block.softmax()
    expected = [block.product("o", rows, probabilities, probabilities, block.read("v", block.values))]
    if graph.stats:
        # An error in a logarithm is a relative error of the sum. Large scores add float32's rounding.
        scale = 1.0 + abs(memory.xp.where(stats == -np.inf, 0.0, stats)) * 0.01
        allowed = block.tolerance("bfloat16" if graph.fp8 else graph.dtype, graph.k[2])
        indices = block.inputs.indices("stats", rows, with_padding=True)
        expected.append(Expected(graph.tensors["stats"], indices, stats, scale, allowed))
    return expected


def backward(graph: Attention, memory: Memory, tf32: bool, region: Region | None) -> list[Expected]:
    inputs = _Inputs(graph, memory, tf32)
    key_gradients = functools.cache(lambda heads: _key_gradients(inputs, heads, region))
    gradients = {
        "dq": lambda: _query_gradient(inputs, region),
        "dk": lambda: key_gradients(graph.k[1])[0],
        "dv": lambda: key_gradients(graph.v[1])[1],
        "dbias": lambda: _bias_gradient(inputs, region),
    }
    return [gradients[tensor.name]() for tensor in graph.outputs if not region or tensor.name == region.name]


def _query_gradient(inputs: _Inputs, region: Region | None) -> Expected:
    block, scale = _query_sample(inputs, region), inputs.graph.score_scale
    _, _, gradient, size = block.gradients()
    return block.product("dq", block.queries, gradient * scale, size * scale, block.k)


def _key_gradients(inputs: _Inputs, heads: int, region: Region | None) -> tuple[Expected, Expected]:
    """dk and dv, of which those hold whose tensor has so many heads."""
    graph, scale = inputs.graph, inputs.graph.score_scale
    row_cost, each = max(graph.q[2] * graph.q[1] // heads, graph.v[3]), graph.groups // heads
    if region:
        batches, sampled, keys = _rows_in(inputs, region, 1)
    else:
        batches, sampled, keys = _sample_rows(graph, heads, inputs.kv_len, graph.k[2], row_cost)
    block = _Block(inputs, batches, (sampled[:, None] * each + np.arange(each)).ravel(), np.arange(graph.q[2]), keys)
    arrays = (*block.gradients(), block.q)
    probabilities, do, gradient, size, q = (array.reshape(block.pairs // each, -1, array.shape[2]) for array in arrays)
    probabilities, gradient, size = (array.transpose(0, 2, 1) for array in (probabilities, gradient, size))
    rows = (batches[:, None, None, None], sampled[:, None, None], keys[:, None])
    dk = block.product("dk", rows, gradient * scale, size * scale, q)
    return dk, block.product("dv", rows, probabilities, probabilities, do)


def _bias_gradient(inputs: _Inputs, region: Region | None) -> Expected:
    """A few queries and keys of every sequence and head, since those that share a bias add up."""
    graph, tensor = inputs.graph, inputs.graph.tensors["dbias"]
    most = SAMPLE_ELEMENTS // (graph.q[0] * graph.q[1] * max(graph.q[3], graph.v[3]))
    [queries], [keys] = sample([graph.q[2]], most), sample([graph.k[2]], min(most, 256))
    outer, sharing = whole((graph.q[0], graph.groups)), graph.q[1] // graph.groups
    shared = tuple(axis for axis in (0, 1) if tensor.shape[axis] == 1)
    if region:
        *own, queries = _rows_in(inputs, region, sharing)
        outer, keys = [outer[axis] if axis in shared else own[axis] for axis in (0, 1)], region.axes[3]
    _, _, gradient, size = _Block(inputs, outer[0], outer[1], queries, keys).gradients()
    outer[1] = (outer[1][:, None] * sharing + np.arange(sharing)).ravel()
    sums, squares = (
        terms.reshape(*map(len, outer), len(queries), len(keys)).sum(axis=shared, keepdims=True)
        for terms in (gradient, size * size)
    )
    indices = np.ix_(*(outer[axis][: 1 if axis in shared else None] for axis in (0, 1)), queries, keys)
    return expected_sums(tensor, indices, sums, squares, tolerance(graph.dtype, graph.q[0] * graph.q[1]))


def write_forward(graph: Attention, memory: Memory) -> None:
    """Compute the whole of `o` and `stats`, which the backward pass takes as inputs."""
    inputs, sharing, width = _Inputs(graph, memory), graph.q[1] // graph.groups, max(graph.k[3], graph.v[3])
    rows = BLOCK_ELEMENTS // (sharing * max(graph.k[2], width))
    for batches, groups in blocks(whole((graph.q[0], graph.groups)), rows // max(graph.q[2], width)):
        for [queries] in blocks(whole([graph.q[2]]), rows):
            block = _Block(inputs, batches, groups, queries, np.arange(graph.k[2]))
            probabilities, stats = block.softmax()
            o = probabilities @ block.read("v", block.values) / inputs.scales.get("descale_o", 1.0)
            for name, values in (("o", o), ("stats", stats)):
                memory.write(graph.tensors[name], values, *inputs.indices(name, block.queries, with_padding=True))
