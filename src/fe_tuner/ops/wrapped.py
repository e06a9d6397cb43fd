"""A graph that holds a product, and adds work round it.

It is no product itself. So no form or kernel that knows only products can take it for one, and leave that work out.
"""

from functools import cached_property

from .graph import Graph
from .product import Product
from .tensor import Tensor


class Wrapped(Graph):
    inner: Product

    @cached_property
    def op(self) -> str:  # type: ignore[override]
        return self.inner.op

    @cached_property
    def dtype(self) -> str:  # type: ignore[override]
        return self.inner.dtype

    @cached_property
    def layout(self) -> str:  # type: ignore[override]
        return self.inner.layout

    @property
    def plain(self) -> Product:
        return self.inner

    @property
    def has_weights(self) -> bool:
        return self.inner.has_weights

    @property
    def product_sizes(self) -> tuple[int, int, int]:
        return self.inner.product_sizes

    @property
    def multiplies(self) -> int:
        return self.inner.multiplies

    def copies_for(self, inner: Graph) -> dict[str, Tensor]:
        """The temporaries that an inner graph has in the place of some of its tensors, by those tensors' names."""
        return {}
