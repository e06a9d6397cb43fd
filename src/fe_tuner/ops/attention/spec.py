"""The settings of an attention pass, and the tensors that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..graph import Graph, Need
from ..tensor import Tensor, is_fp8, packed, scale_tensor

Sizes = tuple[int, ...]

_FORWARD_SCALES = ("descale_q", "descale_k", "descale_v", "scale_o")
_BACKWARD_SCALES = (*_FORWARD_SCALES[:3], "descale_o", "descale_do", "scale_ds", "scale_dq", "scale_dk", "scale_dv")
_FORM_SETTINGS = ("repeat_queries_along", "dumps_dropout")


@dataclass(frozen=True, repr=False)
class AttentionSpec(Graph):
    op: str
    q: Sizes  # always (B, H, S, D), even where the tensor is ragged or paged
    k: Sizes
    v: Sizes
    dtype: str
    layout: str
    causal: str | None = None
    scale: float | None = None
    stats: bool = False
    lengths: bool = False
    ragged: Sizes | None = None  # the rows of q, and of k and v
    page_size: int | None = None
    pages: int | None = None
    window: Sizes | None = None  # how many keys a query sees before and after its own
    mask: Sizes | None = None
    bias: Sizes | None = None
    bias_grad: bool = False
    alibi: bool = False
    dropout: float = 0.0
    packed_qkv: bool = False
    q_strides: Sizes | None = None
    k_strides: Sizes | None = None
    v_strides: Sizes | None = None
    repeat_queries_along: int | None = None  # for a form: a dimension of q whose stride is 0
    dumps_dropout: bool = False  # for the check: the mask is one more output

    @property
    def backward(self) -> bool:
        return self.op == "sdpa_backward"

    @property
    def fp8(self) -> bool:
        return is_fp8(self.dtype)

    @property
    def groups(self) -> int:
        """How many sets of query heads there are that share both their keys and their values."""
        return math.lcm(self.k[1], self.v[1])

    @property
    def has_forms(self) -> bool:
        return self.dtype != "float32"  # which only our own kernels run

    @property
    def has_hard_inputs(self) -> bool:
        return not self.fp8

    def logical_shape(self, name: str) -> Sizes:
        """The (B, H, S, D) of q, k, v or o, or of its gradient."""
        return {"q": self.q, "k": self.k, "v": self.v, "o": (*self.q[:3], self.v[3])}[name[-1]]

    def offsets_of(self, name: str) -> str | None:
        """For a tensor that is ragged, the input that says where each sequence starts."""
        if not self.ragged or (self.page_size and name[-1] in "kv"):
            return None
        return "kv_offsets" if name[-1] in "kv" else "q_offsets"

    def _rows(self, name: str) -> Tensor:
        shape, order = self.logical_shape(name), (0, 2, 1, 3) if self.layout == "bshd" else None
        if self.ragged and self.offsets_of(name):
            shape, order = (self.ragged[name[-1] in "kv"], shape[1], shape[3]), None
        elif self.page_size and self.pages and name in ("k", "v"):
            shape = (self.pages, shape[1], self.page_size, shape[3])
        tensor = packed(name, shape, self.dtype, order)
        if name == "q" and (along := self.repeat_queries_along) is not None:
            once = packed(name, (*shape[:along], 1, *shape[along + 1 :]), self.dtype, order)
            return tensor._replace(strides=(*once.strides[:along], 0, *once.strides[along + 1 :]))
        if name in ("q", "k", "v") and self.packed_qkv:
            token = sum(heads * size for _, heads, _, size in (self.q, self.k, self.v))
            outer = (token, shape[2]) if self.ragged else (shape[2] * token, shape[3], token)
            return tensor._replace(strides=(*outer, 1))
        return tensor._replace(strides=getattr(self, f"{name}_strides", None) or tensor.strides)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that either pass can have."""
        batch, keys = self.q[0], self.k[2]
        tensors = [self._rows(gradient + name) for name in "qkvo" for gradient in ("", "d")]
        tensors.append(packed("stats", (*self.q[:3], 1), "float32", role="statistics"))
        for side, longest, total in zip(("q", "kv"), (self.q[2], keys), self.ragged or (0, 0)):
            tensors.append(Tensor(f"{side}_len", (batch,), (1,), "int32", "lengths", (longest,)))
            tensors.append(Tensor(f"{side}_offsets", (batch + 1,), (1,), "int32", "offsets", (total, longest)))
        if self.page_size and self.pages:
            table = packed("page_table", (batch, -(-keys // self.page_size)), "int32", role="pages")
            tensors.append(table._replace(limits=(self.pages - 1,)))
        if self.mask:
            tensors.append(packed("mask", self.mask, "bool"))
        if self.bias:
            tensors += [packed(name, self.bias, self.dtype) for name in ("bias", "dbias")]
        if self.dropout:
            tensors += [packed("seed", (1,), "int64", role="seed"), packed("kept", (*self.q[:3], keys), "float32")]
        if self.fp8:
            tensors += map(scale_tensor, _FORWARD_SCALES + _BACKWARD_SCALES)
        return {tensor.name: tensor for tensor in tensors}

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        names = ["q", "k", "v", "o", "do", "stats"] if self.backward else ["q", "k", "v"]
        if self.ragged:
            names += ["q_offsets", "kv_len" if self.page_size else "kv_offsets"]
        elif self.lengths:
            names += ["kv_len", "q_len"]
        names += ["page_table", "mask", "bias", "seed", *(_BACKWARD_SCALES if self.backward else _FORWARD_SCALES)]
        return tuple(self.tensors[name] for name in names if name in self.tensors)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        optional = {"stats": self.stats, "kept": self.dumps_dropout, "dbias": self.bias_grad}
        names = ("dq", "dk", "dv", "dbias") if self.backward else ("o", "stats", "kept")
        return tuple(self.tensors[name] for name in names if optional.get(name, True))

    @property
    def is_in_cudnn(self) -> bool:
        return self.dtype != "float32"

    @property
    def multiplies(self) -> int:
        """Only the pairs of a query and a key that the causal mask and the window leave count."""
        queries, keys, (before, after) = self.q[2], self.k[2], self.band
        diagonal = keys - queries if self.causal == "bottom_right" else 0
        scores = queries * keys if after is None else _pairs_up_to(diagonal + after, queries, keys)
        if before is not None:
            scores -= _pairs_up_to(diagonal - before - 1, queries, keys)
        widths = 3 * self.q[3] + 2 * self.v[3] if self.backward else self.q[3] + self.v[3]
        return math.prod(self.q[:2]) * scores * widths

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        return math.prod(self.q[:3]), self.v[3], self.k[2]

    @property
    def band(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before and after its own place. None is all."""
        if self.window:
            return self.window[0], self.window[1]
        # A single query at the bottom right needs no mask.
        return None, 0 if self.causal == "top_left" or (self.causal and self.q[2] > 1) else None

    @property
    def is_plain(self) -> bool:
        """Whether every query sees every key, as it is, in packed 16-bit tensors, with as many heads in v as in k."""
        basic = {"q", "k", "v", "causal", "scale", "stats", "dtype", "layout"}
        is_usual = self.dtype in ("float16", "bfloat16") and self.k[1] == self.v[1]
        return self.arguments.keys() <= basic and self.band == (None, None) and is_usual

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.q[3]) if self.scale is None else self.scale

    @property
    def alibi_slopes(self) -> list[float]:
        """Each head's slope, as in the ALiBi paper's code: heads past a power of two fall between the others."""
        heads = self.q[1]
        whole = 1 << (heads.bit_length() - 1)
        steps = [*range(1, whole + 1), *(extra + 0.5 for extra in range(heads - whole))]
        return [2 ** (-8 * step / whole) for step in steps]

    def _settings(self) -> dict[str, Any]:
        values = ((name, getattr(self, name), field.default) for name, field in self.__dataclass_fields__.items())
        return {name: list(value) if type(value) is tuple else value for name, value, usual in values if value != usual}

    @property
    def form_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self._settings().items() if name in _FORM_SETTINGS}

    @property
    def arguments(self) -> dict[str, Any]:
        implied = {
            "op",
            "dtype",
            "layout",
            *_FORM_SETTINGS,
            "k" if self.k == self.q else "",
            "v" if self.v == self.k else "",
        }
        values = {name: value for name, value in self._settings().items() if name not in implied}
        return values | {"dtype": self.dtype, "layout": self.layout}

    @property
    def needs(self) -> list[Need]:
        bottom_right = self.causal == "bottom_right" and self.band != (None, None)
        needs: dict[Need, object] = {
            Need("attention", capability=(8, 0)): True,
            Need("FP8 attention", (9, 0), (9, 1)): self.fp8,
            Need("FP8 attention with causal='bottom_right'", (10, 0), (9, 7)): self.fp8 and bottom_right,
            Need("FP8 attention with a single query", (10, 0)): self.fp8 and self.q[2] == 1,
        }
        if self.dtype != "float32":
            ampere = Need("ragged attention below compute capability 9.0", cudnn=(9, 18, 1), only_below=(9, 0))
            needs |= {ampere: self.ragged, Need("ragged attention", cudnn=(9, 5)): self.ragged}
            needs[Need("paged attention", cudnn=(9, 5))] = self.page_size
        return [need for need, applies in needs.items() if applies]


def _pairs_up_to(lead: int, queries: int, keys: int) -> int:
    """The pairs in which the key's index is at most the query's plus `lead`."""
    with_endless_keys = _triangle(lead + queries) - _triangle(lead)
    past_the_last_key = _triangle(lead + queries - keys) - _triangle(lead - keys)
    return with_endless_keys - past_the_last_key


def _triangle(side: int) -> int:
    return side * (side + 1) // 2 if side > 0 else 0
