"""A graph that is a core, such as a product or a norm, with an epilogue after it."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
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


def operand_tensors(
    operands: Sequence[Operand], others: Sequence[Tensor], core: Tensor, channel_axis: int
) -> tuple[Tensor, ...]:
    """The tensor of each operand. One that is named like another tensor of the graph gains an underscore."""
    taken = {CORE, *KEYWORDS_OF_A_CALL, *(tensor.name for tensor in others)}
    own, tensors = {operand.name for operand in operands}, []
    for operand in operands:
        name = operand.name
        while name in taken or (name != operand.name and name in own):
            name += "_"
        taken.add(name)
        tensors.append(operand_tensor(operand._replace(name=name), core, channel_axis))
    return tuple(tensors)


class Fused(Graph):
    epilogue: Epilogue
    channel_axis: ClassVar[int]  # of the result

    @property
    @abstractmethod
    def core_inputs(self) -> tuple[Tensor, ...]: ...

    @property
    @abstractmethod
    def result(self) -> Tensor:
        """The first output. The epilogue's others differ only in their names."""

    @property
    def core_outputs(self) -> tuple[Tensor, ...]:
        """What the core gives beside its result. They follow the epilogue's outputs."""
        return ()

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        result, numbers = self.result, range(2, len(self.epilogue.outputs) + 1)
        return result, *(result._replace(name=f"{result.name}{number}") for number in numbers), *self.core_outputs

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        return operand_tensors(self.epilogue.operands, self.core_inputs + self.outputs, self.result, self.channel_axis)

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
