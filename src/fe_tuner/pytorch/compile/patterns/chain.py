"""Follows a layer's result through the steps that an epilogue can take in."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from ..nodes import CONVERT, VIEWS, always_equal, aten, inverse, is_beside, is_layer, is_tensor, value
from ..ranges import is_finite, is_nonzero
from ..weights import Weights
from .activations import activation_of

ADD, SUBTRACT, MULTIPLY, DIVIDE = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
_POOLS_AND_JOINS = ("mean", "sum", "var_mean", "amax", "cat", "avg_pool2d", "_low_memory_max_pool_with_offsets")


class Chain(NamedTuple):
    """The steps from a layer's result to the node `last`."""

    last: fx.Node
    axis: int  # of the channels in `last`
    affine: tuple[tuple[Any, Any], ...] = ()  # operators, each with a number or a node that has one for each channel
    sample_bias: fx.Node | None = None
    residual: fx.Node | None = None
    residual_views: int = 0  # how many of the views come before the residual
    activation: dict[str, Any] | None = None
    residual_last: bool = False
    views: tuple[fx.Node, ...] = ()

    @property
    def scales(self) -> bool:
        return any(operator in (MULTIPLY, DIVIDE) for operator, _ in self.affine)

    @property
    def settings(self) -> dict[str, Any]:
        flags = {"sample_bias": self.sample_bias, "residual": self.residual, "residual_last": self.residual_last}
        return {name: True for name, present in flags.items() if present} | (self.activation or {})

    @property
    def words(self) -> list[str]:
        """What it takes in. A batch norm is a scale and a shift."""
        shifts = any(operator in (ADD, SUBTRACT) for operator, _ in self.affine)
        steps = {"scale": self.scales, "shift": shifts, "sample bias": self.sample_bias, "residual": self.residual}
        return [word for word, present in steps.items() if present] + list((self.activation or {}).values())[:1]

    @property
    def end(self) -> str:
        """Why it goes no further."""
        users = list(self.last.users)
        if len(users) != 1:
            return f"its result has {len(users)} readers"
        if users[0].op == "output":
            return "its result leaves the graph"
        name = getattr(users[0].target, "overloadpacket", users[0].target).__name__
        if is_layer(users[0]) or name == "convolution":
            return "a layer follows"
        return f"no epilogue takes the {name} that follows"

    @property
    def must_be_stored(self) -> bool:
        """Whether Inductor would spend a pass over the result on these steps, and not do them on a reader's way in."""
        return _must_be_stored(self.last)


def _must_be_stored(node: fx.Node) -> bool:
    for user in node.users:
        if getattr(user.target, "is_view", False) or user.target in (aten.clone.default, CONVERT):
            if _must_be_stored(user):
                return True
        elif not _is_fusible(user):
            return True
    return False


def _is_fusible(node: fx.Node) -> bool:
    """Whether Inductor writes this node's kernel itself."""
    if not hasattr(node.target, "tags"):
        return False
    is_elementwise = torch.Tag.pointwise in node.target.tags or activation_of(node) is not None
    return is_elementwise or node.target.overloadpacket.__name__ in _POOLS_AND_JOINS


def longest_chain(start: fx.Node, dtype: torch.dtype, weights: Weights | None, views: bool = False) -> Chain:
    """The longest chain that ends in `dtype`. Without `weights`, it takes only an activation."""
    first = Chain(start, 1)
    return [first, *(chain for chain in _chains(first, dtype, weights, views) if _can_end(chain, dtype))][-1]


def _chains(chain: Chain, dtype: torch.dtype, weights: Weights | None, views: bool) -> Iterator[Chain]:
    while len(chain.last.users) == 1:
        [user] = chain.last.users
        if not (is_tensor(user) and value(user).is_floating_point() and is_beside(chain.last, user)):
            return
        if views and (user.target in VIEWS or user.target is aten.permute.default):
            longer = _through_view(chain, user)
        elif always_equal(value(user).shape, value(chain.last).shape):
            longer = _through_step(chain, user, dtype, weights)
        else:
            return
        if longer is None:
            return
        yield (chain := longer._replace(last=user))


def _can_end(chain: Chain, dtype: torch.dtype) -> bool:
    result = value(chain.last)
    return result.dtype == dtype and (not chain.views or _has_strides_of_its_views(chain))


def _has_strides_of_its_views(chain: Chain) -> bool:
    order = list(range(value(chain.views[-1]).ndim))
    for view in chain.views:
        if view.target is aten.permute.default:
            order = [order[axis] for axis in view.args[1]]
    return value(chain.last).permute(inverse(order)).is_contiguous()


def _through_view(chain: Chain, view: fx.Node) -> Chain | None:
    """A matrix product's rows may be given a shape, and its dimensions another order after that."""
    if view.target is aten.permute.default:
        return chain._replace(views=(*chain.views, view), axis=inverse(view.args[1])[chain.axis])
    if not chain.views and always_equal(value(view).shape[-1:], value(chain.last).shape[-1:]):
        return chain._replace(views=(view,), axis=value(view).ndim - 1)
    return None


def _through_step(chain: Chain, step: fx.Node, dtype: torch.dtype, weights: Weights | None) -> Chain | None:
    if step.target is aten.clone.default or (step.target is CONVERT and step.args[1] in (dtype, torch.float32)):
        return chain
    if activation := activation_of(step):
        return None if chain.activation else chain._replace(activation=activation)
    if step.target not in (ADD, SUBTRACT, MULTIPLY, DIVIDE) or step.kwargs or step.args[0] is step.args[1]:
        return None
    first, second = step.args
    if first is not chain.last and step.target in (SUBTRACT, DIVIDE):
        return None
    other = second if first is chain.last else first
    if other == 1 and step.target in (MULTIPLY, DIVIDE):
        return chain
    return _through_arithmetic(chain, step.target, other, dtype, weights) if weights else None


def _through_arithmetic(chain: Chain, operator: Any, other: Any, dtype: torch.dtype, weights: Weights) -> Chain | None:
    result = value(chain.last)
    if isinstance(other, int | float):
        varying = set()
    elif is_tensor(other) and value(other).is_floating_point() and value(other).device == result.device:
        shape = [1] * (result.ndim - value(other).ndim) + list(value(other).shape)
        varying = {axis for axis, size in enumerate(shape) if not always_equal([size], [1])}
    else:
        return None
    is_sum = not (chain.activation or chain.residual_last)
    is_whole = is_tensor(other) and always_equal(value(other).shape, result.shape) and value(other).dtype == dtype

    if is_sum and varying <= {chain.axis} and operator in (ADD, SUBTRACT):
        return chain._replace(affine=(*chain.affine, (operator, other)))
    if is_sum and varying <= {chain.axis} and not (chain.residual or chain.sample_bias):
        # A scale may go into the filter, so it must not change with the input. It multiplies each term on its own, so
        # an infinite one would give Inf - Inf.
        is_fixed = not is_tensor(other) or weights.decide(other)
        is_safe = is_fixed and (is_nonzero if operator is DIVIDE else is_finite)(other)
        return chain._replace(affine=(*chain.affine, (operator, other))) if is_safe else None
    if operator is ADD and is_whole and not chain.residual:
        return chain._replace(residual=other, residual_views=len(chain.views), residual_last=not is_sum)
    if operator is ADD and is_sum and varying == {0, 1} and result.ndim > 2 and not (chain.views or chain.sample_bias):
        return chain._replace(sample_bias=other) if value(other).dtype == dtype else None
    return None
