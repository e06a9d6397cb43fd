"""The graph of an attention pass."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..graph import Graph
from ..kernel import Kernel, cuda_source, dtype_code
from ..tensor import Tensor, packed

if TYPE_CHECKING:
    from ..sampling import Expected, Memory

# Users report NaN gradients from some plans when every score is about this low.
_VERY_NEGATIVE_SCORE = -120.0


@dataclass(frozen=True, repr=False)
class Attention(Graph):
    op: str
    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]
    causal: str | None
    scale: float | None
    stats: bool
    lengths: bool
    dtype: str
    layout: str
    repeat_queries_along: int | None = None  # for a form: a dimension of q whose stride is 0

    has_hard_inputs = True
    compiles_every_plan = True

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that either pass can have."""
        order = (0, 2, 1, 3) if self.layout == "bshd" else None
        shapes = {"q": self.q, "k": self.k, "v": self.v, "o": (*self.q[:3], self.v[3])}
        tensors = [packed(d + name, shape, self.dtype, order) for name, shape in shapes.items() for d in ("", "d")]
        tensors.append(packed("stats", (*self.q[:3], 1), "float32", role="statistics"))
        tensors += [packed(name, self.q[:1], "int32", role="lengths") for name in ("kv_len", "q_len")]
        if (along := self.repeat_queries_along) is not None:
            once = packed("q", (*self.q[:along], 1, *self.q[along + 1 :]), self.dtype, order)
            tensors[0] = once._replace(shape=self.q, strides=(*once.strides[:along], 0, *once.strides[along + 1 :]))
        return {tensor.name: tensor for tensor in tensors}

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        extra = ("o", "do", "stats") if self.op == "sdpa_backward" else ("kv_len", "q_len") if self.lengths else ()
        return tuple(self.tensors[name] for name in ("q", "k", "v", *extra))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        names = ("dq", "dk", "dv") if self.op == "sdpa_backward" else ("o", "stats") if self.stats else ("o",)
        return tuple(self.tensors[name] for name in names)

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        return math.prod(self.q[:3]), self.v[3], self.k[2]

    @property
    def longest_lengths(self) -> dict[str, int]:
        return {"kv_len": self.k[2], "q_len": self.q[2]} if self.lengths else {}

    @property
    def form_settings(self) -> dict[str, Any]:
        return {} if self.repeat_queries_along is None else {"repeat_queries_along": self.repeat_queries_along}

    @property
    def masks_by_position(self) -> bool:
        """A single query at the bottom right needs no mask."""
        return self.causal == "top_left" or (self.causal is not None and self.q[2] > 1)

    @property
    def sees_every_key(self) -> bool:
        return not self.masks_by_position and not self.lengths

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.q[3]) if self.scale is None else self.scale

    @property
    def arguments(self) -> dict[str, Any]:
        values: dict[str, Any] = {"q": list(self.q)}
        if self.k != self.q:
            values["k"] = list(self.k)
        if self.v != self.k:
            values["v"] = list(self.v)
        values |= {name: getattr(self, name) for name in ("causal", "scale", "stats", "lengths") if getattr(self, name)}
        return values | {"dtype": self.dtype, "layout": self.layout}

    def cudnn_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        return ([self.q[0], 1, 1, 1], [1, 1, 1, 1]) if tensor.role == "lengths" else super().cudnn_geometry(tensor)

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        settings: dict[str, Any] = {"attn_scale": self.score_scale}
        if self.causal and self.masks_by_position:
            settings["diagonal_alignment"] = getattr(cudnn.diagonal_alignment, self.causal.upper())
            settings["diagonal_band_right_bound"] = 0
        if self.op == "sdpa_backward":
            return list(pygraph.sdpa_backward(*inputs.values(), use_deterministic_algorithm=deterministic, **settings))
        if self.lengths:
            settings |= {"use_padding_mask": True, "seq_len_q": inputs["q_len"], "seq_len_kv": inputs["kv_len"]}
        results = pygraph.sdpa(inputs["q"], inputs["k"], inputs["v"], generate_stats=self.stats, **settings)
        return list(results)[: len(self.outputs)]

    def final_kernels(self) -> tuple[Kernel, ...]:
        if not self.lengths:
            return ()
        (batch, heads, queries, size), (_, kv_heads, keys, value_size) = self.q, self.v
        source = cuda_source(
            Path(__file__).with_name("padding.cu"),
            DTYPE=dtype_code(self.dtype),
            BATCH=batch,
            HEADS=heads,
            KV_HEADS=kv_heads,
            QUERIES=queries,
            KEYS=keys,
            SIZE=size,
            VALUE_SIZE=value_size,
            SCALE=f"(float){self.score_scale!r}",
            TOP_LEFT=int(self.causal == "top_left"),
            BOTTOM_RIGHT=int(self.causal == "bottom_right"),
            STATS=int(self.stats),
            **row_macros(self, "qkvo"),
        )
        operands = tuple(tensor.name for tensor in self.inputs + self.outputs)
        return (Kernel("settle_padding", source, operands, blocks=-(-batch * heads * queries // 8), threads=256),)

    def fill_inputs(self, memory: Memory, hard: bool = False) -> None:
        from . import reference

        # Scores of about 1 keep the softmax from collapsing onto one key, whatever the scale.
        mean, deviation = 0.0, (self.score_scale * math.sqrt(self.q[3])) ** -0.5
        if hard:
            mean = math.sqrt(-_VERY_NEGATIVE_SCORE / (self.score_scale * self.q[3]))
            deviation = mean / 16
        memory.randomize(self.tensors["q"], mean, deviation)
        memory.randomize(self.tensors["k"], -mean, deviation)
        memory.randomize(self.tensors["v"])
        if self.lengths:
            reference.write_lengths(self, memory)
        if self.op == "sdpa_backward":
            memory.randomize(self.tensors["do"])
            reference.write_forward(self, memory)

    def reference(self, memory: Memory, tf32: bool) -> list[Expected]:
        from . import reference

        return reference.forward(self, memory) if self.op == "sdpa" else reference.backward(self, memory)


def row_macros(graph: Attention, names: str) -> dict[str, str]:
    """For a kernel: where a row of each named tensor starts."""
    return {
        f"{name.upper()}_ROW(b, h, s)": "((b) * {}LL + (h) * {}LL + (s) * {}LL)".format(*graph.tensors[name].strides)
        for name in names
    }
