"""Grows a fusion from a layer's result, node by node, for as long as an epilogue can hold what they compute."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from ....errors import ArgumentError
from ....fusion.epilogue import CORE, MOST_OPERANDS, Epilogue, Kind, Operand, as_short_form
from ....fusion.expression import Call, Term, parts, text
from ....fusion.syntax import MOST_CALLS, contracted, number
from ..nodes import (
    CONVERT,
    VIEWS,
    always_equal,
    aten,
    has_the_shape_of,
    in_the_same_pass,
    inverse,
    is_beside,
    is_layer,
    is_tensor,
    readers_before,
    value,
)
from ..ranges import is_finite, is_nonzero
from ..weights import Weights
from .pointwise import DERIVATIVES, KEPT_WHOLE, as_term

ADD, SUBTRACT, MULTIPLY, DIVIDE = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
COPIES = (aten.clone.default, aten.alias.default, CONVERT, *VIEWS)  # where they keep the shape
_POOLS_AND_JOINS = ("mean", "sum", "var_mean", "amax", "cat", "avg_pool2d", "_low_memory_max_pool_with_offsets")
_ROW_NORMS = ("native_layer_norm", "native_layer_norm_backward", "rms_norm", "rms_norm_backward")
_PRODUCTS = (aten.convolution.default, aten.convolution_backward.default)
FOLDED_TERMS = 2  # a scale and a shift, which count towards an epilogue's limits


class Input(NamedTuple):
    """A tensor that a fusion reads beside the layer's result."""

    node: fx.Node
    operand: Operand
    views: int  # how many of the fusion's views come before it is read


class Fusion(NamedTuple):
    """The nodes from a layer's result to `last`, which alone has readers outside them."""

    last: fx.Node
    axis: int = 1  # of the channels in `last`
    affine: tuple[tuple[Any, Any], ...] = ()  # operators, each with a number or a node that has one for each channel
    term: Term = CORE  # in which CORE is the result after the affine steps
    inputs: tuple[Input, ...] = ()
    views: tuple[fx.Node, ...] = ()
    is_cut_short: bool = False  # it could hold more, and that would save no pass
    activations: tuple[tuple[fx.Node, Term], ...] = ()  # of `last`, as further outputs
    earlier: tuple[tuple[fx.Node, Term], ...] = ()  # nodes on the way to `last` that others read, as further outputs
    sums: tuple[Term, ...] = ()  # to add up for each channel, in which CORE is `last`

    @property
    def terms(self) -> list[Term]:
        return [self.term, *(term for _, term in self.activations + self.earlier)]

    @property
    def short_form(self) -> Epilogue | None:
        """That of its term, which the affine steps would keep."""
        operands = tuple(each.operand for each in self.inputs)
        return None if any(each.kind == "channel" for each in operands) else as_short_form(self.term, operands)

    @property
    def words(self) -> list[str]:
        """What it takes in. A batch norm is a scale and a shift."""
        operators = {operator for operator, _ in self.affine}
        found = ["scale"] * bool(operators & {MULTIPLY, DIVIDE}) + ["shift"] * bool(operators & {ADD, SUBTRACT})
        if self.activations or self.earlier or not (short := self.short_form):
            return [*found, *map(text, self.terms)]
        given = short.arguments
        found += [name.replace("_", " ") for name in ("sample_bias", "residual") if name in given]
        return found + ([given["activation"]] if "activation" in given else [])

    @property
    def end(self) -> str:
        """Why it goes no further."""
        users = list(self.last.users)
        if self.is_cut_short:
            return "the next kernel does the rest on its way in"
        if len(users) != 1:
            return f"its result has {len(users)} readers"
        if users[0].op == "output":
            return "its result leaves the graph"
        name = getattr(users[0].target, "overloadpacket", users[0].target).__name__
        if is_layer(users[0]) or name == "convolution":
            return "a layer follows"
        return f"no epilogue takes the {name} that follows"

    @property
    def summary(self) -> str:
        return f"fused: {', '.join(self.words) or 'nothing'} ({self.end})"

    @property
    def must_be_stored(self) -> bool:
        """Whether Inductor would spend a pass over the result on these nodes, and not do them on a reader's way in."""
        return _must_be_stored(self.activations[0][0] if self.activations else self.last)


def _must_be_stored(node: fx.Node) -> bool:
    for user in node.users:
        if getattr(user.target, "is_view", False) or user.target in COPIES:
            if _must_be_stored(user):
                return True
        elif not is_fusible(user):
            return True
    return False


def is_stored(node: fx.Node) -> bool:
    """Whether a tensor lies in memory anyway, with no gaps, so that Inductor need not write it for a layer to read."""
    if getattr(node.target, "is_view", False):
        return always_equal([value(node).numel()], [value(node.args[0]).numel()]) and is_stored(node.args[0])
    is_computed = is_fusible(node) or node.target in COPIES
    return not is_computed or any(is_layer(user) or user.target in _PRODUCTS for user in node.users)


def is_fusible(node: fx.Node) -> bool:
    """Whether Inductor writes this node's kernel itself."""
    if not hasattr(node.target, "tags"):
        return False
    is_elementwise = torch.Tag.pointwise in node.target.tags or node.target in KEPT_WHOLE | DERIVATIVES
    return is_elementwise or node.target.overloadpacket.__name__ in _POOLS_AND_JOINS + _ROW_NORMS


class Growth(NamedTuple):
    """How fusions grow from one layer, whose result must end up in `dtype`."""

    dtype: torch.dtype
    weights: Weights | None = None  # if given, leading scales and shifts are kept apart, to be folded
    views: tuple[Any, ...] = ()  # the operators that it goes through, if the layer's channels come last

    def fusions(self, start: fx.Node) -> list[Fusion]:
        """The largest fusion that pays and then, if that is another, the largest that has a short form.

        cuDNN has its best kernels for short forms. So a longer fusion must save a pass over the result.
        """
        found = self.all_fusions(start)
        short = [each for each in found if (form := each.short_form) and (self.weights or not form.operands)][-1]
        largest = [each for each in found if each is short or each.must_be_stored][-1]
        if largest is short or found.index(largest) < found.index(short):
            return [short._replace(is_cut_short=short is not found[-1])]
        return [largest._replace(is_cut_short=largest is not found[-1]), short]

    def all_fusions(self, start: fx.Node, axis: int = 1) -> list[Fusion]:
        """From the smallest on."""
        first = Fusion(start, axis)
        return [first, *filter(self._can_end, self._grown(first))]

    def between(self, source: fx.Node, last: fx.Node) -> Fusion | None:
        """The fusion from `source` to `last`, if there is one. The source may have other readers."""
        start = Fusion(source)
        alike = (user for user in source.users if has_the_shape_of(last, user))
        readers = [user for user in alike if user is last or last in readers_before([user], last.next)]
        with contextlib.suppress(ArgumentError):
            first = (len(readers) == 1 and self._folded(start, readers[0])) or self._to_the_next_join(start, readers)
            return next((each for each in (first, *self._grown(first)) if each.last is last), None)
        return None

    def with_an_activation(self, start: fx.Node) -> Fusion | None:
        """The largest fusion with a second output, if one of its readers is a function of it alone, and is stored."""
        fusion = self.all_fusions(start)[-1]
        for each in self._from_each_reader(fusion):
            if each.inputs == fusion.inputs:
                return fusion._replace(activations=((each.last, each.term),))
        return None

    def with_a_scaled_copy(self, start: fx.Node) -> Fusion | None:
        """The largest fusion with a second output, if one reader scales it for each channel, as a frozen norm does.

        The fusion ends at that reader, whose operands may be computed late.
        """
        fusion = self.all_fusions(start)[-1]
        for each in self._from_each_reader(fusion):
            added = [own.operand.kind for own in each.inputs[len(fusion.inputs) :]]
            if "channel" in added and in_the_same_pass(fusion.last, each.last):
                return each
        return None

    def with_a_function_of_weights(self, start: fx.Node, is_wanted: Callable[[fx.Node], bool]) -> Fusion | None:
        """The largest fusion with a second output, if one reader is a function of it and of weights, as Snake is.

        The fusion ends at that function, for which `is_wanted` must hold.
        """
        fusion = self.all_fusions(start)[-1]
        for each in self._from_each_reader(fusion):
            added = each.inputs[len(fusion.inputs) :]
            if is_wanted(each.last) and all(self.weights and self.weights.decide(own.node) for own in added):
                return each
        return None

    def _from_each_reader(self, fusion: Fusion) -> Iterator[Fusion]:
        """If its result has several readers: the fusions through each one that would save a pass, largest first."""
        for reader in fusion.last.users if len(fusion.last.users) > 1 else ():
            with contextlib.suppress(ArgumentError):
                first = self._to_the_next_join(fusion._replace(earlier=((fusion.last, fusion.term),)), [reader])
                for each in reversed([first, *self._grown(first)]):
                    is_a_function = each.views == fusion.views and each.term != fusion.term
                    fits = sum(map(_size, each.terms)) <= MOST_CALLS and self._can_end(each)
                    if is_a_function and fits and each.must_be_stored:
                        yield each

    def _can_end(self, fusion: Fusion) -> bool:
        return value(fusion.last).dtype == self.dtype and (not fusion.views or _has_strides_of_its_views(fusion))

    def _grown(self, fusion: Fusion) -> Iterator[Fusion]:
        """Ever larger fusions."""
        while fusion.last.users:
            user, is_alone = next(iter(fusion.last.users)), len(fusion.last.users) == 1
            try:
                if is_alone and user.target in self.views:
                    fusion = _through_view(fusion, user)
                else:
                    fusion = (is_alone and self._folded(fusion, user)) or self._to_the_next_join(
                        fusion, fusion.last.users
                    )
            except ArgumentError:
                return
            yield fusion

    def _to_the_next_join(self, fusion: Fusion, readers: Iterable[fx.Node]) -> Fusion:
        """Take in readers until only one node's value is needed. Raises ArgumentError if one cannot be taken in.

        They go in the graph's order, so a tensor from outside cannot depend on any of them.
        """
        terms = dict(fusion.earlier) | {fusion.last: fusion.term}
        inputs, waiting = list(fusion.inputs), set(readers)

        def term_of(given: Any) -> Term:
            if isinstance(given, int | float):
                return number(given)
            if given in terms:
                return terms[given]
            for each in inputs:
                if (each.node, each.views) == (given, len(fusion.views)):
                    return each.operand.name
            kind, name = self.kind(fusion, given), f"a{len(inputs) + 1}"
            inputs.append(Input(given, Operand(name, kind, value(given).dtype != self.dtype), len(fusion.views)))
            return name

        while waiting:
            waiting.remove(node := min(waiting))
            self.require_alike(fusion, node)
            term = terms[node.args[0]] if node.target in COPIES else as_term(node, term_of)
            if term is None or len(inputs) > MOST_OPERANDS - FOLDED_TERMS or _size(term) > MOST_CALLS:
                raise ArgumentError("no epilogue can hold it")
            terms[node] = _without_a_factor_of_one(term)
            if not waiting:
                return fusion._replace(last=node, term=contracted(terms[node]), inputs=tuple(inputs))
            waiting |= node.users.keys()
        raise ArgumentError("nothing reads it")

    def require_alike(self, fusion: Fusion, node: fx.Node) -> None:
        """The node must have the result's shape, device and stream, and its dtype or float32."""
        if not (is_tensor(node) and is_beside(fusion.last, node) and value(node).dtype in (self.dtype, torch.float32)):
            raise ArgumentError("it is of another kind")
        if not has_the_shape_of(fusion.last, node):
            raise ArgumentError("it has another shape")

    def kind(self, fusion: Fusion, given: Any) -> Kind:
        """How a tensor varies over the result. Raises ArgumentError if no operand can stand for it."""
        result = value(fusion.last)
        if not (is_tensor(given) and value(given).is_floating_point() and value(given).device == result.device):
            raise ArgumentError("it is no tensor of numbers on the same device")
        shape = [1] * (result.ndim - value(given).ndim) + list(value(given).shape)
        varying = {axis for axis, size in enumerate(shape) if not always_equal([size], [1])}
        if varying <= {fusion.axis}:
            return "channel" if varying else "scalar"
        if always_equal(value(given).shape, result.shape) and value(given).dtype == self.dtype:
            return "element"
        if varying == {0, fusion.axis} and result.ndim > 2 and not fusion.views:
            return "sample"
        raise ArgumentError("it varies in another way")

    def _folded(self, fusion: Fusion, node: fx.Node) -> Fusion | None:
        """The fusion with the node among its affine steps, if it is one that can join them."""
        if not self.weights or fusion.earlier or node.target not in (ADD, SUBTRACT, MULTIPLY, DIVIDE) or node.kwargs:
            return None
        self.require_alike(fusion, node)
        (first, second), is_shift = node.args, node.target in (ADD, SUBTRACT)
        other = second if first is fusion.last else first
        if first is second or (first is not fusion.last and node.target in (SUBTRACT, DIVIDE)):
            return None
        if other == 1 and not is_shift:
            return fusion._replace(last=node)
        if not (isinstance(other, int | float) or self.kind(fusion, other) in ("scalar", "channel")):
            return None
        if is_shift:
            fits = _only_adds(fusion.term)
        else:
            # A scale may go into the filter, so it must not change with the input. It multiplies each term on its
            # own, so an infinite one would give Inf - Inf.
            is_fixed = not is_tensor(other) or self.weights.decide(other)
            fits = fusion.term == CORE and is_fixed and (is_nonzero if node.target is DIVIDE else is_finite)(other)
        return fusion._replace(last=node, affine=(*fusion.affine, (node.target, other))) if fits else None


def _only_adds(term: Term) -> bool:
    """Whether the term is CORE, once, plus operands."""
    found = list(parts(term))
    return found.count(CORE) == 1 and all(part.function == "+" for part in found if isinstance(part, Call))


def _size(term: Term) -> int:
    return sum(FOLDED_TERMS if part == CORE else isinstance(part, Call) for part in parts(term))


def _without_a_factor_of_one(term: Term) -> Term:
    is_idle = isinstance(term, Call) and term.function in ("*", "/") and term.arguments[1] == 1
    return term.arguments[0] if is_idle else term  # type: ignore[union-attr]


def _has_strides_of_its_views(fusion: Fusion) -> bool:
    order = list(range(value(fusion.views[-1]).ndim))
    for view in fusion.views:
        if view.target is aten.permute.default:
            order = [order[axis] for axis in view.args[1]]
    return value(fusion.last).permute(inverse(order)).is_contiguous()


def _through_view(fusion: Fusion, view: fx.Node) -> Fusion:
    """A matrix product's rows may be given a shape, and its dimensions another order after that."""
    if is_beside(fusion.last, view) and view.target is aten.permute.default:
        return fusion._replace(last=view, views=(*fusion.views, view), axis=inverse(view.args[1])[fusion.axis])
    keeps_the_columns = always_equal(value(view).shape[-1:], value(fusion.last).shape[-1:])
    if is_beside(fusion.last, view) and keeps_the_columns and not fusion.views:
        return fusion._replace(last=view, views=(view,), axis=value(view).ndim - 1)
    raise ArgumentError("it mixes the rows with the columns")
