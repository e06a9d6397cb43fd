"""Reads and adds the nodes of a graph of ATen's operators, each of which carries a fake tensor."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...errors import ArgumentError
from ..tensors import example_size

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
MOVE = torch.ops.prims.device_put.default
VIEWS = (aten.view.default, aten.reshape.default)
IS_FIXED, IS_LAYER = "fe_tuner_is_fixed", "fe_tuner_is_layer"  # keys of a node's meta
_FOR_THE_PARTITIONER = ("recompute", "ac_graph_id", "partitioner_tag")  # by which a checkpoint's nodes run again


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def name_of(node: fx.Node) -> str:
    """That of the function or the method that it calls."""
    return getattr(node.target, "__name__", str(node.target))


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_layer(node: fx.Node) -> bool:
    """Whether `rewrite` has made the node. Attention that was routed calls the same operator, and does not count."""
    return IS_LAYER in node.meta


def is_view(node: Any) -> bool:
    return is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def argument(node: fx.Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def example_shape(node: fx.Node) -> tuple[int, ...]:
    """The node's shape in the call that is being compiled."""
    sizes = list(map(example_size, value(node).shape))
    if None in sizes:
        raise ArgumentError("its size depends on a tensor's values")
    return tuple(map(int, sizes))


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes this one, whose axes may count from the end."""
    return sorted(range(len(order)), key=lambda place: order[place] % len(order))


def packed_in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """`tensors.in_order` with no mutation, for tracing into a graph that may have none."""
    return tensor.permute(order).contiguous().permute(inverse(order))


def always_equal(first: Any, second: Any) -> bool:
    """Whether two shapes, or two sets of strides, are the same in every call."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second))


def has_the_shape_of(tensor: fx.Node, other: fx.Node) -> bool:
    return is_tensor(other) and always_equal(value(tensor).shape, value(other).shape)


def annotations(node: fx.Node) -> dict[str, Any]:
    """The model's annotations of a node, such as the stream that runs it."""
    return node.meta.get("custom", {})


def has_streams(graph: fx.Graph) -> bool:
    """Whether the model chooses the stream of any node."""
    return any("stream" in annotations(node) for node in graph.nodes)


def is_beside(first: fx.Node, second: fx.Node) -> bool:
    """Whether two nodes may be fused: they have the same annotations, or the first is an input of the graph."""
    return first.op == "placeholder" or annotations(first) == annotations(second)


def in_the_same_pass(first: fx.Node, second: fx.Node) -> bool:
    """Whether no output's gradient comes in between two nodes of a joint graph."""
    tangents = (node for node in first.graph.find_nodes(op="placeholder") if "tangents" in node.target)
    start = min((user for node in tangents for user in node.users), default=first.graph.output_node())
    return len({(node < start, node.meta.get("partitioner_tag")) for node in (first, second)}) == 1


def uncopied(node: fx.Node) -> fx.Node:
    """The node before any copies that only change the layout."""
    return uncopied(node.args[0]) if node.target is aten.clone.default and is_beside(node.args[0], node) else node


def readers_before(nodes: Iterable[fx.Node], place: fx.Node) -> set[fx.Node]:
    """The nodes that depend on these, directly or not, and lie before `place`."""
    found, waiting = set[fx.Node](), list(nodes)
    while waiting:
        new = [user for user in waiting.pop().users if user < place and user not in found]
        found.update(new)
        waiting += new
    return found


def unconverted(node: fx.Node) -> fx.Node:
    """The node before any copies and changes of precision. A rounding to FP8 is deliberate, and is kept."""
    node = uncopied(node)
    if node.target is CONVERT and _is_wide_float(node) and _is_wide_float(node.args[0]):
        return unconverted(node.args[0]) if is_beside(node.args[0], node) else node
    return node


def after_its_cast(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    """The node's only reader, if that is a cast and the node is not in this dtype. Otherwise the node."""
    is_only_cast = value(node).dtype != dtype and [user.target for user in node.users] == [CONVERT]
    return next(iter(node.users)) if is_only_cast else node


def _is_wide_float(node: fx.Node) -> bool:
    return value(node).is_floating_point() and value(node).itemsize > 1


def emit(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call at the graph's insertion point, with the next node's annotations. An argument must be a tensor."""
    inputs: list[fx.Node] = []
    fx.map_arg((args, kwargs), inputs.append)
    return _added(
        inputs[0].graph, next(value(node).fake_mode for node in inputs if is_tensor(node)), target, args, kwargs
    )


def item(results: fx.Node, place: int) -> fx.Node:
    """Add a node for one of the tensors that `results` returns."""
    return _added(results.graph, value(results)[place].fake_mode, operator.getitem, (results, place), {})


def items(results: fx.Node) -> list[Any]:
    """The node of each of the tensors that `results` returns, or None for one that nothing reads."""
    found = {user.args[1]: user for user in results.users if user.target is operator.getitem and user.users}
    return [*map(found.get, range(len(value(results))))]


def _added(graph: fx.Graph, fake_mode: Any, target: Any, args: Any, kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    if annotations(node.next):
        node.meta["custom"] = dict(annotations(node.next))
    node.meta.update({key: node.next.meta[key] for key in _FOR_THE_PARTITIONER if key in node.next.meta})
    with fake_mode:
        node.meta["val"] = target(*fx.map_arg(args, value), **fx.map_arg(kwargs, value))
    return node


def filled(like: fx.Node, count: int, number: float) -> fx.Node:
    """Add a float32 vector of `count` equal numbers on the device of `like`. It counts as a weight."""
    settings = {"dtype": torch.float32, "device": value(like).device}
    node = _added(like.graph, value(like).fake_mode, aten.full.default, ([count], number), settings)
    node.meta[IS_FIXED] = True
    return node


def converted(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if value(node).dtype == dtype else emit(CONVERT, node, dtype)


def decompose(module: fx.GraphModule, targets: Collection[Any], table: Mapping[Any, Callable[..., Any]]) -> None:
    """Replace the calls of these operators by what Inductor's table makes of them, in subgraphs too."""
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in [node for node in graph.nodes if node.target in targets]:
            with graph.inserting_before(node):
                result = _traced(node, table)
            for user in list(node.users) if isinstance(result, list | tuple) else ():
                assert user.target is operator.getitem
                user.replace_all_uses_with(result[user.args[1]])
                graph.erase_node(user)
            if node.users:
                node.replace_all_uses_with(result)
            graph.erase_node(node)
        graph.eliminate_dead_code()
        graph.owning_module.recompile()


def inlined(function: Callable[[torch.Tensor], torch.Tensor], x: fx.Node) -> fx.Node:
    """Add the operators that a function of one tensor calls."""
    result = _traced(call := emit(lambda tensor: function(tensor), x), {})
    x.graph.erase_node(call)
    return result


def _traced(node: fx.Node, table: Mapping[Any, Callable[..., Any]]) -> Any:
    inputs = node.all_input_nodes
    fake_mode = next(value(each).fake_mode for each in (*inputs, node) if is_tensor(each))

    def call(*values: Any) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(inputs, values)).__getitem__)
        return node.target(*args, **kwargs)

    with fake_mode:
        traced = make_fx(call, table, tracing_mode="symbolic")(*map(value, inputs)).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs))
    for each in traced.nodes:
        args, kwargs = fx.map_arg((each.args, each.kwargs), copies.__getitem__)
        if each.op == "call_function":
            copies[each] = _added(node.graph, fake_mode, each.target, args, kwargs)
            copies[each].meta = node.meta | {"val": value(copies[each])}
    return args[0]  # of the output, which comes last
