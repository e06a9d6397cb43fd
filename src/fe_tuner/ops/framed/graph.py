"""The graph of a convolution that has a prologue or slices."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ...fusion import to_cudnn
from ...fusion.epilogue import CORE, Epilogue
from ...fusion.expression import substituted, text
from ..conv.graph import Convolution
from ..fused import operand_tensor
from ..graph import Graph, cudnn_type
from ..tensor import Tensor
from ..wrapped import Wrapped
from .slices import Strides, suits_cudnn

INPUT = "x"  # what a prologue's text calls the core


@dataclass(frozen=True, repr=False)
class Framed(Wrapped):
    inner: Convolution
    prologue: Epilogue
    order: tuple[int, ...]  # in which a plan takes the operands, as places among the prologue's and then the epilogue's
    strides: tuple[Strides | None, ...]  # of each of `packed_tensors` that is a slice

    @cached_property
    def packed_tensors(self) -> tuple[Tensor, ...]:
        """The inner graph's tensors and then the prologue's operands, as they are with no gaps."""
        inner = self.inner
        operands = (operand_tensor(each, inner.factors[0], inner.channel_axis) for each in self.prologue.operands)
        return (*inner.inputs, *inner.outputs, *operands)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By name. The inner graph's have the same names here."""
        return {
            tensor.name: tensor._replace(strides=strides, is_slice=True) if strides else tensor
            for tensor, strides in zip(self.packed_tensors, self.strides, strict=True)
        }

    def own(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Its tensors in the places of these of an inner graph."""
        return tuple(self.tensors[tensor.name] for tensor in tensors)

    @property
    def prologue_operands(self) -> tuple[Tensor, ...]:
        return tuple(self.tensors[operand.name] for operand in self.prologue.operands)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        operands = self.prologue_operands + self.own(self.inner.operands)
        return (*self.own(self.inner.factors), *(operands[place] for place in self.order))

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.own(self.inner.outputs)

    def copies_for(self, inner: Graph) -> dict[str, Tensor]:
        return {
            tensor.name: tensor._replace(name=f"{tensor.name}*")
            for tensor in inner.inputs + inner.outputs
            if tensor != self.tensors[tensor.name] or (tensor.name == INPUT and not self.prologue.is_empty)
        }

    @property
    def after_the_prologue(self) -> Graph:
        """The rest of the work, on the packed tensor that a prologue gives."""
        strides = (None, *self.strides[1 : len(self.inner.inputs + self.inner.outputs)])
        order = tuple(range(len(self.inner.operands)))
        return Framed(self.inner, Epilogue(), order, strides) if any(strides) else self.inner

    @property
    def anonymous(self) -> Self:
        names = [f"p{place + 1}" for place in range(len(self.prologue.operands))]
        return replace(self, inner=self.inner.anonymous, prologue=self.prologue.renamed(names))

    @property
    def problem(self) -> dict[str, Any]:
        """Its operands are numbered as a plan takes them, since the order of a mapping is no part of a key."""
        names, count = [f"a{self.order.index(n) + 1}" for n in range(len(self.order))], len(self.prologue.operands)
        inner = self.inner.with_epilogue(self.inner.epilogue.renamed(names[count:]))
        numbered = replace(self, inner=inner, prologue=self.prologue.renamed(names[:count]))
        return super().problem | {"arguments": numbered.arguments}

    @property
    def arguments(self) -> dict[str, Any]:
        inner, epilogue, graph = self.inner, self.inner.epilogue, self
        if self.prologue.is_empty:
            # A short form's flags give its operands their usual names.
            values, graph = inner.arguments, self.anonymous if epilogue.short_form else self
        else:  # flags could not say in which order a plan takes the operands
            values = inner.with_epilogue(Epilogue()).arguments
            values["prologue"] = text(substituted(self.prologue.outputs[0], {CORE: INPUT}))
            values |= {} if epilogue.is_empty else {"epilogue": epilogue.text}
            operands = self.prologue.operands + epilogue.operands
            values |= {"operands": {operands[n].name: operands[n].words for n in self.order}} if operands else {}
        slices = {tensor.name: list(tensor.strides) for tensor in graph.inputs + graph.outputs if tensor.is_slice}
        values |= {f"{name}_strides": slices.pop(name) for name in (INPUT, inner.result.name) if name in slices}
        return values | ({"other_strides": slices} if slices else {})

    @property
    def has_finite_results(self) -> bool:
        """A search draws inputs on which the prologue is finite."""
        return self.inner.has_finite_results

    @property
    def compiles_every_plan(self) -> bool:
        return self.inner.compiles_every_plan or not self.prologue.is_empty

    @property
    def is_in_cudnn(self) -> bool:
        """Whether cuDNN may be given the graph as it is.

        An engine may apply a prologue to the padding too. The check sees that only where the prologue changes a zero
        by enough, and that depends on the operands' values.
        """
        return (
            all(map(to_cudnn.is_safe, (self.prologue, self.inner.epilogue)))
            and (self.prologue.is_empty or not self.inner.multiplies_zeros)
            and all(map(suits_cudnn, self.tensors.values(), self.packed_tensors))
        )

    def cudnn_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        return self.inner.cudnn_geometry(tensor)

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        if not self.is_in_cudnn:
            raise ValueError("cuDNN is not given this prologue, epilogue or these strides in one graph")
        if not self.prologue.is_empty:
            shape, strides = self.cudnn_geometry(self.inner.factors[0])

            def shaped(tensor: Any) -> Any:
                return tensor if tensor is inputs[INPUT] else tensor.set_dim(shape).set_stride(strides)

            [value] = to_cudnn.lower(self.prologue, pygraph, inputs | {CORE: inputs[INPUT]}, shaped)
            inputs = inputs | {INPUT: value.set_data_type(cudnn_type(cudnn, self.dtype))}
        return self.inner.lower(cudnn, pygraph, inputs, deterministic)
