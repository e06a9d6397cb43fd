"""With constant weights, moves the nodes that depend only on weights out of a graph, to be computed once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ...ops.graph import digest
from .. import private
from ..aten import has_symbolic_sizes
from ..lowering import PLACE, RUN_INTO
from ..op import RUN
from .folded import Constant, Folded, Folding
from .nodes import aten, is_layer, is_tensor, value
from .weights import Weights

Boxed = Callable[[list[Any]], Any]


class Hoisted(NamedTuple):
    """How to call a graph whose constants have become its first inputs. Places are among the old inputs."""

    folding: Folding
    sources: list[int]  # the weights that the folding takes
    kept: list[int]  # the inputs that the graph still takes
    checks: list[tuple[int, tuple[int, ...], tuple[int, ...]]]  # a place, with the shape and the strides to check

    def around(self, compiled: Boxed) -> Boxed:
        """Wrap the graph's compiled code to take the old inputs."""
        (_, _, kept, checks), folded = self, Folded(self.folding, self.sources)
        check = private.compiler().assert_size_stride

        def run(inputs: list[Any]) -> Any:
            at = inputs.__getitem__
            for place, shape, strides in checks:
                check(at(place), shape, strides)
            arguments = [*folded.of(inputs), *map(at, kept)]
            inputs.clear()
            return compiled(arguments)

        return run

    def new_inputs(self, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        constants = graph.find_nodes(op="placeholder")[: len(self.folding.constants)]
        return [*map(value, constants), *(inputs[place] for place in self.kept)]

    def new_places(self, static: Sequence[int]) -> list[int]:
        """The new inputs whose addresses stay the same, given the old ones."""
        count = len(self.folding.constants)
        return [*range(count), *(count + new for new, old in enumerate(self.kept) if old in static)]


def hoist_constants(graph: fx.Graph, weights: Weights) -> Hoisted | None:
    """Make the graph's constants its first inputs. Returns None if it has none.

    Dynamo gives all models of one class the same compiled code, so the constants cannot be a part of it.
    """
    placeholders = graph.find_nodes(op="placeholder")
    if not (constants := _constants(graph, weights)):
        return None
    folding, sources = _folding(constants)
    for number, node in enumerate(constants):
        with graph.inserting_before(placeholders[0]):
            new = graph.placeholder(f"constant{number}")
        with value(node).fake_mode:
            new.meta["val"] = value(node).new_empty_strided(value(node).shape, value(node).stride())
        node.replace_all_uses_with(new)
    graph.eliminate_dead_code()
    kept = [place for place, node in enumerate(placeholders) if node.users or not weights.decide(node)]
    others = [placeholders[place] for place in kept]
    for node in set(placeholders).difference(others):
        graph.erase_node(node)
    # Inductor's code would spend 0.5 µs on each constant in every call, to check strides that `Folded` has set.
    checks_here = _only_inputs_need_checks(graph, others)
    checks = [(place, *_geometry(node)) for place, node in zip(kept, others) if checks_here and value(node).numel()]
    return Hoisted(folding, [placeholders.index(node) for node in sources], kept, checks)


def _only_inputs_need_checks(graph: fx.Graph, inputs: list[fx.Node]) -> bool:
    """Whether checking these inputs against fixed sizes and strides can replace all of Inductor's checks.

    Inductor also checks the result of each kernel that it leaves to PyTorch or to a library, whose strides it predicts.
    """
    targets = {node.target for node in graph.nodes if node.op == "call_function"} - {
        RUN,
        RUN_INTO,
        PLACE,
        operator.getitem,
    }
    own = {target for target in targets if getattr(target, "namespace", None) in ("aten", "prims")}
    compiled = set(filter(private.is_lowered, own)) - {aten.convolution.default}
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


def _folding(results: list[fx.Node]) -> tuple[Folding, list[fx.Node]]:
    """How to compute these nodes, and from which placeholders."""
    needed = set(results)
    for node in reversed(results[0].graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    nodes = list(filter(needed.__contains__, results[0].graph.nodes))
    sources, graph = [node for node in nodes if node.op == "placeholder"], fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    formulas: dict[fx.Node, str] = {}
    reads: dict[fx.Node, tuple[int, ...]] = {node: (place,) for place, node in enumerate(sources)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in reads:
            formulas[node] = digest(repr((_geometry(node), value(node).dtype)))
            continue
        inputs: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), inputs.append)
        reads[node] = tuple(dict.fromkeys(place for each in inputs for place in reads[each]))
        # The numbering tells `a * b + a` from `a * b + b`, and is the same in every graph.
        named = {each: (formulas[each], [*map(reads[node].index, reads[each])]) for each in inputs}
        formulas[node] = digest(repr((str(node.target), fx.map_arg((node.args, node.kwargs), named.__getitem__))))
    graph.output([copies[node] for node in results])
    constants = tuple(Constant(formulas[node], reads[node], value(node).stride()) for node in results)
    return Folding(graph.python_code("self").src, constants), sources
