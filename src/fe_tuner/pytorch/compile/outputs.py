"""Gives eager's strides to outputs that are parts of a larger tensor."""

from typing import Any

from torch import fx

from .nodes import always_equal, aten, emit, is_tensor, is_view, value


def keep_strides_of_slices(graph: fx.Graph, returned: int | None = None) -> None:
    """Inductor keeps only the order of a view's strides, so a slice of a channels-last buffer would have other gaps.

    It does keep the exact strides of what `as_strided` reads, so each such slice is taken from one. The outputs from
    `returned` on are only saved, and may have any strides.
    """
    for output in dict.fromkeys(filter(is_tensor, graph.output_node().args[0][:returned])):
        view, base = output, output
        while is_view(base):
            view, base = base, base.args[0]
        is_a_part = is_tensor(base) and not always_equal([value(base).numel()], [value(output).numel()])
        if is_a_part and base.op == "call_function" and view.target is not aten.as_strided.default:
            with graph.inserting_before(view):
                shape = _sizes(base, aten.sym_size.int, value(base).shape)
                strides = _sizes(base, aten.sym_stride.int, value(base).stride())
                view.update_arg(0, emit(aten.as_strided.default, base, shape, strides))


def _sizes(tensor: fx.Node, query: Any, sizes: Any) -> list[Any]:
    return [size if isinstance(size, int) else emit(query, tensor, axis) for axis, size in enumerate(sizes)]
