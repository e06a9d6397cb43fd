"""Gives eager's strides to outputs that are parts of a larger tensor."""

import operator
from typing import Any

from torch import fx

from .nodes import always_equal, aten, emit, is_tensor, value


def keep_strides_of_slices(graph: fx.Graph) -> None:
    """Inductor keeps only the order of a view's strides, so a slice of a channels-last buffer would have other gaps.

    It does keep the exact strides of what `as_strided` reads, so each such slice is taken from one.
    """
    for output in filter(is_tensor, graph.output_node().all_input_nodes):
        view, base = output, output
        while _is_view(base):
            view, base = base, base.args[0]
        is_a_part = is_tensor(base) and not always_equal([value(base).numel()], [value(output).numel()])
        if is_a_part and base.op == "call_function" and view.target is not aten.as_strided.default:
            with graph.inserting_before(view):
                shape = _sizes(base, aten.sym_size.int, value(base).shape)
                strides = _sizes(base, aten.sym_stride.int, value(base).stride())
                view.update_arg(0, emit(aten.as_strided.default, base, shape, strides))


def _is_view(node: Any) -> bool:
    return _is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _sizes(tensor: fx.Node, query: Any, sizes: Any) -> list[Any]:
    return [size if isinstance(size, int) else emit(query, tensor, axis) for axis, size in enumerate(sizes)]
