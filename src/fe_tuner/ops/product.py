"""What convolutions and matrix products share: sums of products of two tensors, and then an epilogue."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from .epilogue import Epilogue
from .graph import Graph, Need
from .tensor import Tensor, is_fp8, packed, scale_tensor


class Product(Graph):
    epilogue: Epilogue
    channel_axis: ClassVar[int]  # the result's dimension along which the bias runs

    @property
    @abstractmethod
    def factors(self) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def operand_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        """`cudnn_geometry` for the factors, the result and the residual."""

    @abstractmethod
    def lower_product(self, pygraph: Any, first: Any, second: Any) -> Any: ...

    @property
    def sum_length(self) -> int:
        """How many products one output element adds up, at most."""
        return self.product_sizes[2]

    @property
    def out_dtype(self) -> str:
        return self.epilogue.out_dtype or self.dtype

    @cached_property
    def bare(self) -> Product | None:
        """The product alone, if a kernel of ours could add the epilogue. In FP8, it would have lost its digits."""
        if self.epilogue == Epilogue() or is_fp8(self.dtype):
            return None
        return dataclasses.replace(self, epilogue=Epilogue())  # type: ignore[type-var]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        [result], tensors = self.outputs, list(self.factors)
        if self.epilogue.bias:
            dtype = self.epilogue.bias_dtype or ("float32" if is_fp8(result.dtype) else result.dtype)
            tensors.append(packed("bias", (result.shape[self.channel_axis],), dtype))
        if self.epilogue.residual:
            tensors.append(result._replace(name="residual"))
        if self.epilogue.channel_scale:
            tensors.append(packed("channel_scale", (result.shape[self.channel_axis],), "float32"))
        if self.epilogue.sample_bias:
            tensors.append(packed("sample_bias", result.shape[:2], result.dtype))
        if is_fp8(self.dtype):
            tensors += [scale_tensor(f"descale_{factor.name}") for factor in self.factors]
        if is_fp8(result.dtype):
            tensors.append(scale_tensor(f"scale_{result.name}"))
        return tuple(tensors)

    @property
    def needs(self) -> list[Need]:
        return [Need("FP8", capability=(8, 9))] if is_fp8(self.dtype) else []

    def cudnn_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        if len(tensor.shape) > 1 and tensor.name != "sample_bias":
            return self.operand_geometry(tensor)
        _, result_strides = self.operand_geometry(self.outputs[0])
        shape = [1] * len(result_strides)
        shape[self.channel_axis] = size = tensor.shape[-1]
        strides = [size if stride >= result_strides[self.channel_axis] else 1 for stride in result_strides]
        strides[self.channel_axis] = 1
        if tensor.name == "sample_bias":
            shape[0], strides[0] = tensor.shape[0], size
        return shape, strides

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        shape, strides = self.cudnn_geometry(self.outputs[0])
        value = self.lower_product(pygraph, *(inputs[factor.name] for factor in self.factors))
        scales = [*(f"descale_{factor.name}" for factor in self.factors), "channel_scale"]
        steps = [(pygraph.mul, name) for name in scales]
        # cuDNN's precompiled fusions match only with the residual before the bias.
        if not self.epilogue.residual_last:
            steps.append((pygraph.add, "residual"))
        for operation, name in (*steps, (pygraph.bias, "bias"), (pygraph.add, "sample_bias")):
            if name in inputs:
                value = operation(value.set_dim(shape).set_stride(strides), inputs[name])
        value = self.epilogue.lower_activation(pygraph, value.set_dim(shape).set_stride(strides))
        if self.epilogue.residual_last:
            value = pygraph.add(value, inputs["residual"])
        if is_fp8(self.out_dtype):
            value = pygraph.mul(value, inputs[self.inputs[-1].name])
        return [value]
