"""Few queries against many keys leave most of the GPU idle. Split the keys, and merge by the softmax statistics.

Query heads that share a KV head are folded into the queries on the way.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ....ops import BUILDERS, Graph
from ....ops.attention.graph import Attention
from ....ops.attention.kernels import row_macro
from ....ops.kernel import Kernel, cuda_source, dtype_code
from ....ops.tensor import Tensor, packed
from ....program import Choice
from ..form import Form, connect
from ..remap import Side, index

_TILE_QUERIES, _FEWEST_KEYS = 64, 128
# How many tiles of work to aim at, the likeliest first: a few for each SM of a large GPU.
_WANTED_TILES = (256, 128, 512)


class Merge(NamedTuple):
    graph: Attention
    splits: int

    def partial(self, name: str) -> Tensor:
        """The inner result as (B, KV heads, splits, sharing heads * queries, size)."""
        (batch, heads, queries, _), kv_heads = self.graph.q, self.graph.k[1]
        rows, size = heads // kv_heads * queries, self.graph.tensors[name].shape[3]
        shape = (batch, kv_heads, self.splits, rows, size)
        order = (0, 1, 2, 3, 4) if self.graph.layout == "bhsd" else (0, 2, 3, 1, 4) if name == "o" else (0, 2, 1, 3, 4)
        return packed(f"{name}'", shape, self.graph.tensors[name].dtype, order)

    def kernel(self) -> Kernel:
        graph = self.graph
        batch, heads, queries, size = graph.tensors["o"].shape
        rows = {f"PARTIAL_{n.upper()}(b, h, i, r)": row_macro(self.partial(n).strides, "bhir") for n in ("o", "stats")}
        rows["O_ROW(b, h, s)"] = row_macro(graph.tensors["o"].strides)
        source = cuda_source(
            Path(__file__).with_name("split_keys.cu"),
            DTYPE=dtype_code(graph.dtype),
            BATCH=batch,
            HEADS=heads,
            SHARING=heads // graph.k[1],
            QUERIES=queries,
            VALUE_SIZE=size,
            SPLITS=self.splits,
            STATS=int(graph.stats),
            **rows,
        )
        operands = ("o'", "stats'", *(tensor.name for tensor in graph.outputs))
        return Kernel(
            "merge_splits", source, operands, -(-batch * heads * queries * size // 256), 256, may_start_early=True
        )


def forms(graph: Graph) -> Iterator[Form]:
    if not isinstance(graph, Attention) or graph.op != "sdpa" or not graph.is_plain:
        return
    (batch, heads, queries, _), (_, kv_heads, keys, _) = graph.q, graph.k
    tiles = batch * kv_heads * -(-heads // kv_heads * queries // _TILE_QUERIES)
    possible = [n for n in range(2, min(128, keys // _FEWEST_KEYS) + 1) if keys % n == 0]
    if possible and tiles < max(_WANTED_TILES) // 2:
        for splits in dict.fromkeys(min(possible, key=lambda n: abs(n * tiles - wanted)) for wanted in _WANTED_TILES):
            yield _split(graph, splits, repeat_in_place=False)
            if graph.layout == "bhsd" or batch == 1:
                yield _split(graph, splits, repeat_in_place=True)


def _split(graph: Attention, splits: int, repeat_in_place: bool) -> Form:
    """The form with so many splits. The queries are copied for each, or repeated by a stride of 0."""
    (batch, heads, queries, size), (_, kv_heads, keys, value_size) = graph.q, graph.v
    axes = {"b": batch, "h": kv_heads, "m": heads // kv_heads, "s": queries, "i": splits, "t": keys // splits}
    axes |= {"d": size, "e": value_size}
    # The splits become heads or sequences, whichever leaves K and V where they are.
    along = 1 if graph.layout == "bhsd" else 0
    front = (index("b", "h"), index("i")) if along else (index("b", "i"), index("h"))
    indices = {
        "q": (*front, index("m", "s"), index("d")),
        "k": (*front, index("t"), index("d")),
        "v": (*front, index("t"), index("e")),
    }
    shapes = {name: [item.count(axes) for item in items] for name, items in indices.items()}
    inner = BUILDERS["sdpa"](**graph.arguments | shapes | {"causal": False, "stats": True})
    assert isinstance(inner, Attention)
    sides = [Side(tensor, indices[tensor.name]) for tensor in inner.inputs]
    if repeat_in_place:
        inner = dataclasses.replace(inner, repeat_queries_along=along)
        q, items = inner.inputs[0], indices["q"]
        once = q._replace(shape=(*q.shape[:along], 1, *q.shape[along + 1 :]))
        sides[0] = Side(once, (*items[:along], index(), *items[along + 1 :]))
    outer = [(index("b"), index("h", "m"), index("s")), *[(index("b"), index("h"), index("i", "t"))] * 2]
    pairs = [(Side(ours, (*front, side.indices[3])), side) for ours, front, side in zip(graph.inputs, outer, sides)]
    choices = [Choice.of("split_keys", "keys split in {splits}", splits=splits)]
    choices += [] if repeat_in_place else [Choice.of("copy_queries", "queries copied")]
    return connect(choices, inner, [*pairs, None, None], axes)._replace(finish=Merge(graph, splits))
