"""What convolutions and matrix products share: sums of products of two tensors, and then an epilogue."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, Self

from ..fusion import to_cudnn
from ..fusion.epilogue import CORE, Epilogue
from .fused import Fused
from .graph import Need
from .tensor import Tensor, is_fp8, scale_tensor


class Product(Fused):
    out_dtype: str | None  # of an FP8 product, if it is not that of the factors

    @property
    @abstractmethod
    def factors(self) -> tuple[Tensor, ...]: ...

    @property
    def core_inputs(self) -> tuple[Tensor, ...]:
        return self.factors

    @abstractmethod
    def operand_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        """`cudnn_geometry` for the factors, and for tensors of the result's shape."""

    @abstractmethod
    def lower_product(self, pygraph: Any, first: Any, second: Any) -> Any: ...

    @property
    def sum_length(self) -> int:
        """How many products one output element adds up, at most."""
        return self.product_sizes[2]

    @property
    def shared_arguments(self) -> dict[str, Any]:
        """The `arguments` that every product's builder has."""
        out_dtype = {"out_dtype": self.out_dtype} if self.out_dtype else {}
        return self.epilogue.arguments | out_dtype | {"dtype": self.dtype, "layout": self.layout}

    @cached_property
    def bare(self) -> Self | None:
        """The product alone, if a kernel of ours could add the epilogue. In FP8, it would have lost its digits."""
        return None if self.epilogue.is_empty or is_fp8(self.dtype) else self.with_epilogue(Epilogue())

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        scales = [f"descale_{factor.name}" for factor in self.factors if is_fp8(self.dtype)]
        scales += [f"scale_{self.result.name}"] * is_fp8(self.result.dtype)
        return (*self.factors, *self.operands, *map(scale_tensor, scales))

    @property
    def needs(self) -> list[Need]:
        return [Need("FP8", capability=(8, 9))] if is_fp8(self.dtype) else []

    def cudnn_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        kind = next((own.kind for own, each in zip(self.epilogue.operands, self.operands) if each == tensor), None)
        if len(tensor.shape) > 1 and kind != "sample":
            return self.operand_geometry(tensor)
        _, result_strides = self.operand_geometry(self.result)
        shape = [1] * len(result_strides)
        shape[self.channel_axis] = size = tensor.shape[-1]
        strides = [size if stride >= result_strides[self.channel_axis] else 1 for stride in result_strides]
        strides[self.channel_axis] = 1
        if kind == "sample":
            shape[0], strides[0] = tensor.shape[0], size
        return shape, strides

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        shape, strides = self.cudnn_geometry(self.result)

        def shaped(tensor: Any) -> Any:
            return tensor.set_dim(shape).set_stride(strides)

        value = self.lower_product(pygraph, *(inputs[factor.name] for factor in self.factors))
        for factor in self.factors if is_fp8(self.dtype) else ():
            value = pygraph.mul(shaped(value), inputs[f"descale_{factor.name}"])
        values = {own.name: inputs[tensor.name] for own, tensor in zip(self.epilogue.operands, self.operands)}
        results = to_cudnn.lower(self.epilogue, pygraph, values | {CORE: value}, shaped)
        return [pygraph.mul(results[0], inputs[self.inputs[-1].name])] if is_fp8(self.result.dtype) else results
