"""A graph that is a core, such as a product or a norm, with an epilogue after it."""

import dataclasses
from abc import abstractmethod
from functools import cached_property
from typing import ClassVar, Self

from ..fusion.epilogue import CORE, Epilogue, Operand
from .graph import Graph
from .tensor import Tensor, is_fp8, packed

KEYWORDS_OF_A_CALL = ("out", "stream")


def operand_tensor(operand: Operand, core: Tensor, channel_axis: int) -> Tensor:
    """The tensor of an operand, in an expression that starts from `core`."""
    if operand.kind == "element":
        return core._replace(name=operand.name)
    if operand.kind == "scalar":
        return packed(operand.name, (1,), "float32", role="number")
    dtype, channels = "float32" if operand.is_float32 or is_fp8(core.dtype) else core.dtype, core.shape[channel_axis]
    return packed(operand.name, (channels,) if operand.kind == "channel" else (core.shape[0], channels), dtype)


class Fused(Graph):
    epilogue: Epilogue
    channel_axis: ClassVar[int]  # of the result

    @property
    @abstractmethod
    def core_inputs(self) -> tuple[Tensor, ...]: ...

    @property
    @abstractmethod
    def result(self) -> Tensor:
        """The first output. Any others differ only in their names."""

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        result, numbers = self.result, range(2, len(self.epilogue.outputs) + 1)
        return result, *(result._replace(name=f"{result.name}{number}") for number in numbers)

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        """The tensor of each of the epilogue's operands. One that is named like another tensor gains an underscore."""
        taken = {CORE, *KEYWORDS_OF_A_CALL, *(tensor.name for tensor in self.core_inputs + self.outputs)}
        own, tensors = {operand.name for operand in self.epilogue.operands}, []
        for operand in self.epilogue.operands:
            name = operand.name
            while name in taken or (name != operand.name and name in own):
                name += "_"
            taken.add(name)
            tensors.append(operand_tensor(operand._replace(name=name), self.result, self.channel_axis))
        return tuple(tensors)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.core_inputs + self.operands

    def with_epilogue(self, epilogue: Epilogue) -> Self:
        return self if epilogue == self.epilogue else dataclasses.replace(self, epilogue=epilogue)  # type: ignore[type-var]

    @property
    def anonymous(self) -> Self:
        return self.with_epilogue(self.epilogue.anonymous)

    @property
    def has_finite_results(self) -> bool:
        return bool(self.epilogue.short_form)
