"""The graph of a product with sums, or statistics, for each channel."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ...fusion.epilogue import CORE, Epilogue
from ..fused import operand_tensor
from ..norm.graph import DEFAULT_EPS
from ..product import Product
from ..tensor import Tensor, packed
from ..wrapped import Wrapped


@dataclass(frozen=True, repr=False)
class Summed(Wrapped):
    """The core of `sums` is the first output as it is stored. They have every operand, the epilogue's too."""

    inner: Product
    sums: Epilogue
    eps: float | None  # if set, it gives a batch norm's statistics in their place

    is_in_cudnn = False

    @property
    def channels(self) -> int:
        return self.inner.result.shape[self.inner.channel_axis]

    @property
    def rows(self) -> int:
        """The terms of each sum."""
        return self.inner.result.span // self.channels

    @property
    def epilogue(self) -> Epilogue:
        """The inner graph's, with every operand."""
        return Epilogue(self.inner.epilogue.outputs, self.sums.operands, None)

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(operand_tensor(each, self.inner.result, self.inner.channel_axis) for each in self.sums.operands)

    @cached_property
    def totals(self) -> tuple[Tensor, ...]:
        names = ("mean", "rstd") if self.eps else ("sum", "sum2")[: len(self.sums.outputs)]
        return tuple(packed(name, (self.channels,), "float32") for name in names)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.inner.factors + self.operands

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.inner.outputs + self.totals

    @property
    def anonymous(self) -> Self:
        return self.renamed([f"a{place + 1}" for place in range(len(self.sums.operands))])

    def renamed(self, names: list[str]) -> Self:
        """The same graph with other names for its operands."""
        new = {each.name: name for each, name in zip(self.sums.operands, names, strict=True)}
        epilogue = self.inner.epilogue.renamed([new[each.name] for each in self.inner.epilogue.operands])
        return replace(self, inner=self.inner.with_epilogue(epilogue), sums=self.sums.renamed(names))

    @property
    def arguments(self) -> dict[str, Any]:
        """With no flags, which could not say in which order a plan takes the operands."""
        values = self.inner.with_epilogue(Epilogue()).arguments
        values |= {} if self.epilogue.is_empty else {"epilogue": self.epilogue.text}
        values |= {"operands": {each.name: each.words for each in self.sums.operands}} if self.operands else {}
        if not self.eps:
            return values | {"sums": self.sums.text}
        return values | {"stats": True} | ({} if self.eps == DEFAULT_EPS else {"eps": self.eps})

    @property
    def has_finite_results(self) -> bool:
        return self.inner.has_finite_results and self.sums.outputs == (CORE,)

    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        raise ValueError("only our own kernels give sums and stats")
