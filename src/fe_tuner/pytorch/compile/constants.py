"""With constant weights, moves the nodes that depend only on weights out of a graph, to be computed once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .. import private
from ..aten import has_symbolic_sizes
from ..op import RUN
from .folded import Folded
from .nodes import aten, is_layer, is_tensor, value
from .weights import Weights

Boxed = Callable[[list[Any]], Any]


def hoist_constants(
    module: fx.GraphModule,
    weights: Weights,
    inputs: Sequence[Any],
    static: Sequence[int],
    compile_rest: Callable[[Sequence[Any], Sequence[int]], Boxed],
) -> Boxed:
    """Compile the module with its constants as new inputs, and return a function of the original inputs.

    Dynamo gives all models of one class the same compiled code, so the constants cannot be a part of it.
    """
    graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
    if not (constants := _constants(graph, weights)):
        return compile_rest(inputs, static)
    folding, sources = _subgraph(constants)
    for number, node in enumerate(constants):
        with graph.inserting_before(placeholders[0]):
            new = graph.placeholder(f"constant{number}")
        with value(node).fake_mode:
            new.meta["val"] = value(node).new_empty_strided(value(node).shape, value(node).stride())
        node.replace_all_uses_with(new)
    graph.eliminate_dead_code()
    kept = [place for place, node in enumerate(placeholders) if node.users or not weights.decide(node)]
    for node in set(placeholders).difference(placeholders[place] for place in kept):
        graph.erase_node(node)
    added = graph.find_nodes(op="placeholder")[: len(constants)]
    examples = list(map(value, added))
    stay_put = [*range(len(constants)), *(len(constants) + n for n, place in enumerate(kept) if place in static)]
    # Inductor's code would spend 0.5 µs on each constant in every call, to check strides that `Folded` has set.
    others = [placeholders[place] for place in kept]
    checks_here = _only_inputs_need_checks(graph, others)
    with private.compiler().config.patch({"size_asserts": False} if checks_here else {}):
        compiled = compile_rest(examples + [inputs[place] for place in kept], stay_put)
    folded = Folded(folding, [example.stride() for example in examples])
    checks = [(place, *_geometry(node)) for place, node in zip(kept, others) if checks_here and value(node).numel()]
    return _with_constants(compiled, folded, [placeholders.index(node) for node in sources], kept, checks)


def _only_inputs_need_checks(graph: fx.Graph, inputs: list[fx.Node]) -> bool:
    """Whether checking these inputs against fixed sizes and strides can replace all of Inductor's checks.

    Inductor also checks the result of each kernel that it leaves to PyTorch or to a library, whose strides it predicts.
    """
    inductor = private.compiler()
    targets = {node.target for node in graph.nodes if node.op == "call_function"} - {RUN, operator.getitem}
    own = {target for target in targets if getattr(target, "namespace", None) in ("aten", "prims")}
    compiled = (own & inductor.lowerings.keys()) - {*inductor.fallbacks, aten.convolution.default}
    are_tensors = all(is_tensor(node) and value(node).layout == torch.strided for node in inputs)
    return targets == compiled and are_tensors and not has_symbolic_sizes(map(value, inputs))


def _geometry(node: fx.Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(value(node).shape), value(node).stride()


def _constants(graph: fx.Graph, weights: Weights) -> list[fx.Node]:
    """The nodes to precompute: those that depend only on weights, and that the rest of the graph reads.

    Outputs stay, since the caller may change them. So do views that only Inductor's kernels read, which cost nothing.
    """
    stays: set[fx.Node] = set()
    returned, found = _returned(graph), []
    for node in reversed(graph.nodes):
        is_view = getattr(node.target, "is_view", False)
        readers = [user for user in node.users if user in stays]
        is_operand = any(is_layer(reader) or _is_transposed_for(node, reader) for reader in readers)
        if not weights.decide(node) or node in returned:
            stays.add(node)
        elif readers and (is_operand or not is_view):
            found.append(node)
        elif readers:
            stays.add(node)
    return found[::-1]


def _returned(graph: fx.Graph) -> set[fx.Node]:
    """The outputs, and the nodes whose memory they may share."""
    returned = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in returned and not _has_new_memory(node):
            returned.update(node.all_input_nodes)
    return returned


def _has_new_memory(node: fx.Node) -> bool:
    """Whether the result shares no memory with an input. Fake tensors tell, as `_unsafe_view`'s schema does not."""
    if not is_tensor(node) or node.target is operator.getitem:
        return not (node.target is operator.getitem or getattr(node.target, "is_view", False))
    inputs = filter(is_tensor, node.all_input_nodes)
    return all(value(each).untyped_storage() is not value(node).untyped_storage() for each in inputs)


def _is_transposed_for(node: fx.Node, reader: fx.Node) -> bool:
    """Whether the node transposes a weight for cuBLAS, a view that would cost the host time in every call."""
    return node.target is aten.permute.default and reader.target in (aten.addmm.default, aten.mm.default)


def _subgraph(results: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A module that computes these nodes, and the placeholders that it takes."""
    needed = set(results)
    for node in reversed(results[0].graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in filter(needed.__contains__, results[0].graph.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return fx.GraphModule({}, graph), [node for node in copies if node.op == "placeholder"]


def _with_constants(compiled: Boxed, folded: Folded, sources: list[int], kept: list[int], checks: list[Any]) -> Boxed:
    """Wrap the compiled code to take the old inputs, among which `sources`, `kept` and `checks` give places."""
    check = private.compiler().assert_size_stride

    def run(inputs: list[Any]) -> Any:
        at = inputs.__getitem__
        for place, shape, strides in checks:
            check(at(place), shape, strides)
        arguments = [*folded.of([*map(at, sources)]), *map(at, kept)]
        inputs.clear()
        return compiled(arguments)

    return private.boxed(run)
