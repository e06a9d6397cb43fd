"""With constant weights, takes what they alone decide out of a graph, and computes it once for each set of them."""

import contextlib
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any
from unittest.mock import patch

from torch import fx

from .. import private
from .folded import Folded
from .layers import is_layer
from .nodes import aten, is_tensor, value
from .weights import Weights

Boxed = Callable[[list[Any]], Any]


def hoist_constants(
    module: fx.GraphModule,
    weights: Weights,
    inputs: Sequence[Any],
    static: Sequence[int],
    compile_rest: Callable[[Sequence[Any], Sequence[int]], Boxed],
) -> Boxed:
    """Compile the module with its constants as new inputs. The result takes the old ones.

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
    with _no_stride_checks({node.name for node in added}):
        compiled = compile_rest(examples + [inputs[place] for place in kept], stay_put)
    folded = Folded(folding, [example.stride() for example in examples])
    return _WithConstants(compiled, folded, [placeholders.index(node) for node in sources], kept)


def _no_stride_checks(names: Collection[str]) -> contextlib.AbstractContextManager[Any]:
    """Inductor's code would spend 0.5 µs on each of these inputs in every call. We lay them out ourselves."""
    if not (names_ := private.input_checks()):
        return contextlib.nullcontext()

    def check_the_others(writer: Any) -> None:
        others = {name: each for name, each in names_.inputs(writer).items() if name not in names}
        with patch.object(writer, "get_graph_inputs", lambda: others):
            names_.write_checks(writer)

    return patch.object(names_.Writer, "codegen_input_size_asserts", check_the_others)


def _constants(graph: fx.Graph, weights: Weights) -> list[fx.Node]:
    """The last nodes that the weights decide. A view is free in a kernel, and an output must be the caller's own."""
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
    """A schema need not say that a result is a view, and `_unsafe_view`'s does not. The fake tensors tell."""
    if not is_tensor(node) or node.target is operator.getitem:
        return not (node.target is operator.getitem or getattr(node.target, "is_view", False))
    inputs = filter(is_tensor, node.all_input_nodes)
    return all(value(each).untyped_storage() is not value(node).untyped_storage() for each in inputs)


def _is_transposed_for(node: fx.Node, reader: fx.Node) -> bool:
    """Whether it is the weight of a linear layer that cuBLAS runs. The host would make that view in every call."""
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


class _WithConstants:
    def __init__(self, compiled: Boxed, folded: Folded, sources: list[int], kept: list[int]) -> None:
        self._compiled, self._folded, self._sources, self._kept = compiled, folded, sources, kept
        self._boxed_call = True  # it takes one list, which it may empty. A wrapper copies only an instance's attributes

    def __call__(self, inputs: list[Any]) -> Any:
        at = inputs.__getitem__
        arguments = [*self._folded.of([*map(at, self._sources)]), *map(at, self._kept)]
        inputs.clear()
        return self._compiled(arguments)
