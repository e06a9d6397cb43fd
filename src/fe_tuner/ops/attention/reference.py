"""Attention in float64, on a sample of sequences, heads and rows."""

from typing import Any

import numpy as np

from ..sampling import (
    BLOCK_ELEMENTS,
    SAMPLE_ELEMENTS,
    Axis,
    Expected,
    Memory,
    blocks,
    count,
    expected_sums,
    sample,
    tolerance,
    whole,
)
from ..tensor import DTYPES
from .graph import Attention

_TILE = 64  # kernels work in tiles of a multiple of this many rows


class _Block:
    """Some queries against some keys. Arrays are (sequence and KV head, query head and row, ...)."""

    def __init__(self, graph: Attention, memory: Memory, batches: Axis, kv_heads: Axis, queries: Axis, keys: Axis):
        self.graph, self.memory = graph, memory
        self.pairs = len(batches) * len(kv_heads)
        sharing = graph.q[1] // graph.k[1]
        batch, kv_head, member, query, _ = np.ix_(batches, kv_heads, np.arange(sharing), queries, np.arange(1))
        q_len, kv_len = self._length("q_len", batch, graph.q[2]), self._length("kv_len", batch, graph.k[2])
        self.query_index = (batch, kv_head * sharing + member, query)
        # Keys in the padding read as zero, so that nothing they hold can reach the result.
        keys = keys[:, None]
        self.key_index = (batch, kv_head, np.where(keys < kv_len, keys, -1))

        seen = {None: kv_len, "top_left": np.minimum(query + 1, kv_len), "bottom_right": kv_len - q_len + query + 1}
        visible = np.where(query < q_len, seen[graph.causal], 0) + 0 * self.query_index[1]
        xp = memory.xp
        self.k = self.read("k", self.key_index)
        self.q = self.read("q", self.query_index)
        scores = self.q @ self.k.transpose(0, 2, 1) * graph.score_scale
        self.scores = xp.where(xp.asarray(keys.T) < xp.asarray(visible.reshape(self.pairs, -1, 1)), scores, -np.inf)

    def _length(self, name: str, batch: Axis, full: int) -> Axis:
        if not self.graph.lengths:
            return np.full_like(batch, full)
        lengths = self.memory.read(self.graph.tensors[name], batch)
        return np.array(lengths.tolist(), dtype=np.int64)

    def indices(self, name: str, rows: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return (*rows, np.arange(self.graph.tensors[name].shape[3]))

    def read(self, name: str, rows: tuple[Axis, ...]) -> Any:
        tensor = self.graph.tensors[name]
        return self.memory.read(tensor, *self.indices(name, rows)).reshape(self.pairs, -1, tensor.shape[3])

    def softmax(self) -> tuple[Any, Any]:
        """The probabilities and the statistics. A row with no keys gives zeros and -inf."""
        xp = self.memory.xp
        top = self.scores.max(axis=2, keepdims=True)
        weights = xp.exp(self.scores - xp.maximum(top, -1e300))
        total = xp.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
        return weights / total, top + xp.log(total)

    def gradients(self) -> tuple[Any, Any, Any, Any]:
        """The probabilities, the upstream gradient, the scores' gradient, and its size before cancelling."""
        probabilities = self.memory.xp.exp(self.scores - self.read("stats", self.query_index))
        do = self.read("do", self.query_index)
        through_values = do @ self.read("v", self.key_index).transpose(0, 2, 1)
        through_sum = (do * self.read("o", self.query_index)).sum(axis=2, keepdims=True)
        scaled = probabilities * self.graph.score_scale
        return (
            probabilities,
            do,
            scaled * (through_values - through_sum),
            scaled * (abs(through_values) + abs(through_sum)),
        )

    def product(self, name: str, rows: tuple[Axis, ...], weights: Any, sizes: Any, values: Any) -> Expected:
        """An output that is weights @ values, where kernels round the weights to the graph's dtype."""
        sizes = sizes + (sizes > 0) * DTYPES[self.graph.dtype].smallest_normal
        squares = (sizes * sizes) @ (values * values)
        allowed = tolerance(self.graph.dtype, values.shape[1])
        return expected_sums(self.graph.tensors[name], self.indices(name, rows), weights @ values, squares, allowed)


def _sample_rows(graph: Attention, length: int, row_cost: int) -> list[Axis]:
    """Sequences, KV heads and rows: the ends, and both sides of the first and the last tile's edge."""
    last_tile = (length - 1) // _TILE * _TILE
    edges = [row for row in (1, _TILE - 1, _TILE, last_tile - 1, last_tile) if 0 <= row < length]
    batches, kv_heads = sample(graph.k[:2], SAMPLE_ELEMENTS // (row_cost * max(graph.k[3], graph.v[3])))
    return [batches, kv_heads, *sample([length], SAMPLE_ELEMENTS // (row_cost * count([batches, kv_heads])), [edges])]


def _query_sample(graph: Attention, memory: Memory) -> _Block:
    row_cost = max(graph.k[2], graph.v[3]) * graph.q[1] // graph.k[1]
    batches, kv_heads, queries = _sample_rows(graph, graph.q[2], row_cost)
    return _Block(graph, memory, batches, kv_heads, queries, np.arange(graph.k[2]))


def forward(graph: Attention, memory: Memory) -> list[Expected]:
    block = _query_sample(graph, memory)
    rows, (probabilities, stats) = block.query_index, block.softmax()
    expected = [block.product("o", rows, probabilities, probabilities, block.read("v", block.key_index))]
    if graph.stats:
        # An error in a logarithm is a relative error of the sum. Large scores add float32's rounding.
        scale = 1.0 + abs(stats) * 0.01
        allowed = tolerance(graph.dtype, graph.k[2])
        expected.append(Expected(graph.tensors["stats"], block.indices("stats", rows), stats, scale, allowed))
    return expected


def backward(graph: Attention, memory: Memory) -> list[Expected]:
    block = _query_sample(graph, memory)
    _, _, gradient, size = block.gradients()
    dq = block.product("dq", block.query_index, gradient, size, block.k)

    row_cost = max(graph.q[2] * graph.q[1] // graph.k[1], graph.v[3])
    batches, kv_heads, keys = _sample_rows(graph, graph.k[2], row_cost)
    block = _Block(graph, memory, batches, kv_heads, np.arange(graph.q[2]), keys)
    probabilities, do, gradient, size = block.gradients()
    probabilities, gradient, size = (array.transpose(0, 2, 1) for array in (probabilities, gradient, size))
    dk = block.product("dk", block.key_index, gradient, size, block.q)
    return [dq, dk, block.product("dv", block.key_index, probabilities, probabilities, do)]


def write_forward(graph: Attention, memory: Memory) -> None:
    """Compute the whole of `o` and `stats`, which the backward pass takes as inputs."""
    sharing, width = graph.q[1] // graph.k[1], max(graph.k[3], graph.v[3])
    rows = BLOCK_ELEMENTS // (sharing * max(graph.k[2], width))
    for batches, kv_heads in blocks(whole(graph.k[:2]), rows // max(graph.q[2], width)):
        for [queries] in blocks(whole([graph.q[2]]), rows):
            block = _Block(graph, memory, batches, kv_heads, queries, np.arange(graph.k[2]))
            probabilities, stats = block.softmax()
            for name, values in (("o", probabilities @ block.read("v", block.key_index)), ("stats", stats)):
                memory.write(graph.tensors[name], values, *block.indices(name, block.query_index))


def write_lengths(graph: Attention, memory: Memory) -> None:
    """Lengths such as a bucket serves: from just under its size down to half of it."""
    batch = np.arange(graph.q[0])
    for name, full in graph.longest_lengths.items():
        lengths = np.maximum(1, full - 1 - batch * full // (2 * len(batch)))
        memory.write(graph.tensors[name], memory.xp.asarray(lengths.astype(np.float64)), batch)
