"""Both passes of a layer norm or an RMS norm over the last dimension, where Inductor could fuse them with nothing."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from ....errors import ArgumentError
from ...peers import Peer
from ..nodes import CONVERT, after_its_cast, aten, converted, items, unconverted, value
from ..rms_norm import RMS_NORM, RMS_NORM_BACKWARD
from ..session import Blueprint
from .growth import Fusion, Growth, is_stored
from .proposal import Context, Proposal, proposal
from .sums import channel_sums, replace_sums

TARGETS = (aten.native_layer_norm.default, RMS_NORM)
GRADIENTS = (aten.native_layer_norm_backward.default, RMS_NORM_BACKWARD)


class _Norm(NamedTuple):
    x: fx.Node  # before any cast by autocast
    weights: list[fx.Node]
    settings: dict[str, Any]  # of both passes

    def affine(self) -> list[fx.Node]:
        """Add the weights in the graph's dtype for them."""
        return [converted(each, self.settings.get("affine_dtype", self.settings["dtype"])) for each in self.weights]


def _described(x: fx.Node, weights: list[Any], eps: Any, context: Context) -> _Norm:
    """`weights` has no place for a bias if it is an RMS norm."""
    if len({each is None for each in weights}) > 1 or isinstance(eps, fx.Node):
        raise ArgumentError("it has only one of a weight and a bias, or its epsilon varies")
    narrow = unconverted(x) if value(unconverted(x)).itemsize <= value(x).itemsize else x
    if not is_stored(narrow):
        raise ArgumentError("Inductor computes its input on the way in")
    # After a convolution, the buffer is channels last whatever the traced strides.
    if not (value(narrow).is_contiguous() or (context.channels_last and _has_channels_moved_last(narrow))):
        raise ArgumentError("its rows are not packed")
    given, dtype = [unconverted(each) for each in weights if each], value(narrow).dtype
    settings = {"rms": len(weights) == 1, "eps": eps, "affine": bool(given), "dtype": dtype}
    settings |= {"affine_dtype": torch.float32} if any(value(each).dtype != dtype for each in given) else {}
    return _Norm(narrow, given, settings)


def _has_channels_moved_last(node: fx.Node) -> bool:
    rank = value(node).ndim
    return node.target is aten.permute.default and [each % rank for each in node.args[1]] == [0, *range(2, rank), 1]


def _require_one_dimension(normalized_shape: Any) -> None:
    if len(normalized_shape) != 1:
        raise ArgumentError("it is over several dimensions")


def proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    if node.target is RMS_NORM:
        x, *weights, eps = node.args
    else:
        x, normalized_shape, *weights, eps = node.args
        _require_one_dimension(normalized_shape)
    (result, *statistics), norm = items(node), _described(x, weights, eps, context)
    if result is None or any(statistics):
        raise ArgumentError("its statistics are read too")
    growth = Growth(norm.settings["dtype"], views=(aten.permute.default,))
    fusions = growth.all_fusions(result, value(result).ndim - 1)
    if not (stored := [each for each in fusions if each.must_be_stored and value(each.last).dtype == growth.dtype]):
        raise ArgumentError("its result is needed in float32, or Inductor fuses it with what follows")
    fusion = stored[-1]
    with node.graph.inserting_before(fusion.last):
        core = [norm.x, *norm.affine()]
    yield proposal(
        Blueprint("layer_norm", norm.settings, Peer(compiled=True, finishes=True), fusion.summary), core, fusion
    )


def gradient_proposals(node: fx.Node, context: Context) -> Iterator[Proposal]:
    if node.target is RMS_NORM_BACKWARD:
        dy, x, *weights, eps = node.args
    else:
        dy, x, normalized_shape, mean, _, *weights, _ = node.args
        _require_one_dimension(normalized_shape)
        if mean.target is not operator.getitem or mean.args[0].target not in TARGETS:
            raise ArgumentError("its forward pass is elsewhere")
        eps = mean.args[0].args[-1]
    norm, dy, (dx, *sums) = _described(x, weights, eps, context), unconverted(dy), items(node)
    dx = dx and after_its_cast(dx, norm.settings["dtype"])
    if not dx or {value(dx).dtype, value(dy).dtype} != {norm.settings["dtype"]}:
        raise ArgumentError("its input needs no gradient, or a gradient is in float32")
    if not (is_stored(dy) and Fusion(dx).must_be_stored):
        raise ArgumentError("Inductor fuses it with the work beside it")
    of_dx = channel_sums(dx, value(dx).ndim - 1)
    wanted = [*([each] if each else [] for each in sums[: len(norm.weights)]), of_dx]
    if dx.target is CONVERT:  # the layer takes its place, and must come before every reader of the sums
        dx.args[0].append(dx)
    with node.graph.inserting_before(dx):
        operands = [dy, norm.x, *norm.affine()[:1]]
    settings, words = norm.settings | {"dx_sum": bool(of_dx)}, "fused: a bias's gradient" if of_dx else "fused: nothing"
    blueprint = Blueprint("layer_norm_backward", settings, Peer(compiled=True, finishes=True), words)
    yield Proposal(blueprint, operands, Fusion(dx), then=functools.partial(replace_sums, wanted))
