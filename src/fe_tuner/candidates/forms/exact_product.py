"""A float32 matrix product as a convolution on the same memory, for which cuDNN has plans that use no TF32."""

from ...ops import BUILDERS
from ...ops.matmul.graph import Matmul
from ...program import Choice, Program
from .form import Form
from .fusion import finished_by_a_kernel


def exact_program(graph: Matmul) -> Program:
    """The program, with the engine still open. A batch of second factors becomes groups."""
    (rows, columns, depth), groups = graph.product_sizes, graph.b[0] if len(graph.b) == 3 else 1
    settings = {"dtype": graph.dtype, "groups": groups}
    if graph.layout == "nn":
        inner, operands = BUILDERS["conv"]((1, groups * depth, columns), (rows, depth, 1), **settings), ("b", "a", "c")
    elif groups == 1:
        inner = BUILDERS["conv"]((1, depth, rows), (columns, depth, 1), layout="nhwc", **settings)
        operands = ("a", "b", "c")
    else:
        inner = BUILDERS["conv_wgrad"]((1, groups * columns, depth), (rows, columns, 1), **settings)
        operands = ("b", "a", "c")
    form = Form((Choice.of("exact_product", "as a convolution"),), inner, operands, (), ())
    return (finished_by_a_kernel(graph, form) if graph.bare else form).program(constant_weights=False)
