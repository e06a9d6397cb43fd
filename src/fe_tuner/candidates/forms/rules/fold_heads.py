"""Query heads that share a KV head, as more queries of one head, so that its keys are read once."""

from collections.abc import Iterator

from ....ops import BUILDERS, Graph
from ....ops.attention.graph import Attention
from ....program import Choice
from ..form import Form, connect
from ..remap import Side, index

_MOST_QUERIES = 128  # more fill a kernel's tile on their own


def forms(graph: Graph) -> Iterator[Form]:
    if not isinstance(graph, Attention) or graph.op != "sdpa" or not graph.is_plain:
        return
    (batch, heads, queries, size), kv_heads = graph.q, graph.k[1]
    if heads == kv_heads or queries >= _MOST_QUERIES:
        return
    sharing = heads // kv_heads
    inner = BUILDERS["sdpa"](**graph.arguments | {"q": (batch, kv_heads, sharing * queries, size), "causal": False})
    axes = {"b": batch, "h": kv_heads, "m": sharing, "s": queries, "t": graph.k[2]}
    axes |= {"d": size, "e": graph.v[3], "one": 1}
    pairs = []
    for ours, theirs in zip(graph.inputs + graph.outputs, inner.inputs + inner.outputs):
        last = index({"q": "d", "k": "d", "stats": "one"}.get(ours.name, "e"))
        if ours.name in ("k", "v"):
            pairs.append((Side(ours, (index("b"), index("h"), index("t"), last)),) * 2)
        else:
            outer = Side(ours, (index("b"), index("h", "m"), index("s"), last))
            pairs.append((outer, Side(theirs, (index("b"), index("h"), index("m", "s"), last))))
    yield connect([Choice.of("fold_heads", "{count} heads folded into the queries", count=sharing)], inner, pairs, axes)
