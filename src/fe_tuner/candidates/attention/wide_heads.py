"""Wide heads as two of cuDNN's matrix products with a softmax between, in blocks that bound the workspace."""

import itertools
from pathlib import Path
from typing import NamedTuple

from ...fusion.epilogue import Epilogue
from ...ops.attention.spec import AttentionSpec
from ...ops.kernel import HEADERS, QUICK_MATH, Kernel, cuda_source, element_constants
from ...ops.matmul.graph import Matmul
from ...program import Choice, CudnnStep, Program

_SOFTMAX = (QUICK_MATH, HEADERS / "vectors.cuh", Path(__file__).with_name("softmax.cu"))
_SCORE_BYTES = 6  # in float32, and as a probability
_FEWEST_ROWS, _MOST_BLOCKS = 128, 64
# A row must fit a block's registers, and a typical probability must be a normal number.
_MOST_KEYS = {"float16": 2**14, "bfloat16": 2**15}
_ALLOWED = {"q", "k", "v", "scale", "stats", "dtype", "layout", "packed_qkv", "q_strides", "k_strides", "v_strides"}


class Blocks(NamedTuple):
    """A block is so many rows of so many sequences, or heads. The last one overlaps the one before."""

    axis: int  # 0 for sequences, 1 for heads
    batch: int
    rows: int

    def starts(self, graph: AttentionSpec) -> list[tuple[int, ...]]:
        """Each block's first sequence, head and row."""
        sizes = [1, 1, self.rows]
        sizes[self.axis] = self.batch
        firsts = ([min(at, end - size) for at in range(0, end, size)] for end, size in zip(graph.q, sizes))
        return list(itertools.product(*firsts))


def _evened(total: int, most: int) -> int:
    return -(-total // -(-total // max(1, most)))


def _blocks(graph: AttentionSpec, most_bytes: int) -> Blocks | None:
    if graph.backward or not graph.arguments.keys() <= _ALLOWED or not graph.q[1] == graph.k[1] == graph.v[1]:
        return None
    axis, rows = int(graph.q[1] > graph.q[0]), most_bytes // (_SCORE_BYTES * _pitch(graph))
    blocks = Blocks(axis, _evened(graph.q[axis], rows // graph.q[2]), _evened(graph.q[2], rows))
    if graph.k[2] > _MOST_KEYS.get(graph.dtype, 0) or blocks.rows < _FEWEST_ROWS:
        return None
    return blocks if len(blocks.starts(graph)) <= _MOST_BLOCKS else None


def _pitch(graph: AttentionSpec) -> int:
    return -(-graph.k[2] // 8) * 8


def products(graph: AttentionSpec, blocks: Blocks) -> tuple[Matmul, Matmul]:
    """The scores of one block, and its probabilities times the values."""
    (axis, count, rows), size, (keys, value_size) = blocks, graph.q[3], graph.v[2:]
    q, k, v, o = ((graph.tensors[name].strides[axis], graph.tensors[name].strides[2]) for name in "qkvo")
    own, plain = (rows * _pitch(graph), _pitch(graph)), Epilogue()
    scores = Matmul((count, rows, size), (count, size, keys), graph.dtype, "nt", plain, (*q, *k, *own), True)
    return scores, Matmul((count, rows, keys), (count, keys, value_size), graph.dtype, "nn", plain, (*own, *v, *o))


def program(graph: AttentionSpec, most_bytes: int) -> Program | None:
    """The program, with both engines still open, or None if the graph does not suit it."""
    if not (blocks := _blocks(graph, most_bytes)):
        return None
    first, second = products(graph, blocks)
    pitch, rows = _pitch(graph), blocks.batch * blocks.rows
    threads = -(-pitch // 1024) * 32
    source = cuda_source(
        *_SOFTMAX,
        **element_constants(graph.dtype),
        THREADS=threads,
        KEYS=graph.k[2],
        PITCH=pitch,
        ROWS=blocks.rows,
        SCALE=f"(float){graph.score_scale!r}",
        STATS=int(graph.stats),
        STATS_STRIDE=graph.tensors["stats"].strides[blocks.axis],
    )
    steps: list[CudnnStep | Kernel] = []
    for start in blocks.starts(graph):
        q, o, stats = (_view(graph, name, start) for name in ("q", "o", "stats"))
        k, v = (_view(graph, name, start[:2]) for name in "kv")
        operands = ("scores'", "probabilities'", stats)[: 2 + graph.stats]
        steps.append(CudnnStep(0, (), first, (q, k, "scores'")))
        steps.append(Kernel("attention_softmax", source, operands, rows, threads, may_start_early=True))
        steps.append(CudnnStep(0, (), second, ("probabilities'", v, o)))
    temporaries = (("scores'", 4 * rows * pitch), ("probabilities'", 2 * rows * pitch))
    choice = Choice.of("two_products", "two matrix products, in {blocks} block(s)", blocks=len(steps) // 3)
    return Program(tuple(steps), temporaries, (choice,))


def _view(graph: AttentionSpec, name: str, start: tuple[int, ...]) -> str:
    tensor = graph.tensors[name]
    offset = tensor.itemsize * sum(index * stride for index, stride in zip(start, tensor.strides))
    return f"{name}+{offset}" if offset else name
