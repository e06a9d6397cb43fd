"""Attention as cuDNN takes it. A name that ends in ' is a temporary, made by the kernel that runs first."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...errors import SetupError
from ..kernel import Kernel
from ..tensor import DTYPES, Tensor
from . import faults, kernels
from .safe_inputs import SafeInputs, safe_inputs
from .spec import AttentionSpec

_OURS_ALONE = ("mask", "q_offsets", "kv_offsets", "offsets_valid'")
_WORKSPACE_LIMIT = "CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT"


@dataclass(frozen=True, repr=False)
class Attention(AttentionSpec):
    @cached_property
    def temporaries(self) -> tuple[Tensor, ...]:
        return kernels.temporaries(self)

    @cached_property
    def _safe_inputs(self) -> SafeInputs:
        return safe_inputs(self)

    @property
    def safe_copies(self) -> dict[str, Tensor]:
        return self._safe_inputs.copies

    def first_kernels(self) -> tuple[Kernel, ...]:
        return (*self._safe_inputs.kernels, *kernels.prepare(self))

    def final_kernels(self) -> tuple[Kernel, ...]:
        return kernels.settle(self)

    def faulty_engines(self, capability: str, cudnn: str) -> dict[int, str]:
        return faults.faulty_engines(self, capability, cudnn)

    @cached_property
    def cudnn_inputs(self) -> tuple[Tensor, ...]:
        replaced = {tensor.name.removesuffix("'") for tensor in self.temporaries}
        kept = tuple(tensor for tensor in self.inputs if tensor.name not in replaced)
        return tuple(tensor for tensor in kept + self.temporaries if tensor.name not in _OURS_ALONE)

    def cudnn_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        shape, strides = list(tensor.shape), list(tensor.strides)
        if len(shape) == 1:
            return [*shape, 1, 1, 1], [1, 1, 1, 1]
        if len(shape) == 2:  # the page table
            return [shape[0], 1, shape[1], 1], [shape[1], shape[1], 1, 1]
        if len(shape) == 3:  # cuDNN knows a ragged tensor by its bounds
            shape = list(self.logical_shape(tensor.name))
            return shape, [shape[2] * strides[0], strides[1], strides[0], 1]
        return shape, strides

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        if self.dtype == "float32":
            raise ValueError("cuDNN has no float32 attention")
        given = {name.removesuffix("'"): tensor for name, tensor in inputs.items()}
        settings = {"attn_scale": self.score_scale} | self._masks(cudnn, given)
        if self.page_size:
            settings |= dict.fromkeys(("paged_attention_k_table", "paged_attention_v_table"), given["page_table"])
            settings["paged_attention_max_seq_len_kv"] = self.k[2]
        if self.dropout:  # any offset into the random stream will do, so the seed serves as that too
            settings["dropout"] = (self.dropout, given["seed"], given["seed"])
        extra = []  # an output that cuDNN takes as an argument
        if self.bias_grad or self.dumps_dropout:
            last = self.outputs[-1]
            extra = [
                pygraph.tensor(*self.cudnn_geometry(last), getattr(cudnn.data_type, DTYPES[last.dtype].cudnn_name))
            ]
            settings["dBias" if self.backward else "rng_dump"] = extra[0]

        names = ["q", "k", "v", "o", "do", "stats"] if self.backward else ["q", "k", "v"]
        if self.fp8:
            names += ["descale_q", "descale_k", "descale_v"]
            backward = [
                "descale_o",
                "descale_do",
                "descale_p",
                "descale_ds",
                "scale_p",
                "scale_dq",
                "scale_dk",
                "scale_dv",
            ]
            names += [*backward, "scale_ds"] if self.backward else ["descale_p", "scale_p", "scale_o"]
        if self.backward:
            if deterministic and _WORKSPACE_LIMIT in os.environ and cudnn.backend_version() >= 92500:
                raise SetupError(f"unset {_WORKSPACE_LIMIT}: with it, cuDNN lists nondeterministic plans unmarked")
            settings["use_deterministic_algorithm"] = deterministic
            if self.ragged:  # makes the workspace follow the tokens, and not the bounds
                settings |= {"max_total_seq_len_q": self.ragged[0], "max_total_seq_len_kv": self.ragged[1]}
        else:
            settings["generate_stats"] = self.stats
            # As one node, it would not get Hopper's kernels. Stored plans have this node's engine numbers on every GPU.
            if "kv_len" in given and self.q[2] > 1 and not self.fp8:
                settings["implementation"] = cudnn.attention_implementation.COMPOSITE
        operation = getattr(pygraph, self.op.replace("sdpa", "sdpa_fp8") if self.fp8 else self.op)
        results = list(operation(*map(given.get, names), **settings))[: len(self.outputs) - len(extra)] + extra

        for name, tensor in (given | dict(zip((output.name for output in self.outputs), results))).items():
            if f"{name}_starts" in given:
                tensor.set_ragged_offset(given[f"{name}_starts"])
        return results

    def _masks(self, cudnn: Any, given: dict[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        before, after = self.band
        prefix = "" if self.fp8 else "diagonal_band_"
        if after is not None:
            settings["diagonal_alignment"] = getattr(cudnn.diagonal_alignment, (self.causal or "top_left").upper())
            settings[f"{prefix}right_bound"] = after
        if before is not None:
            settings[f"{prefix}left_bound"] = before + 1
        if "kv_len" in given:
            settings |= {"use_padding_mask": True, "seq_len_q": given["q_len"], "seq_len_kv": given["kv_len"]}
        if "bias" in given:
            settings["bias"] = given["bias"]
        if self.alibi:
            settings["use_alibi_mask"] = True
        return settings
