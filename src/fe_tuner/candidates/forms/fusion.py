"""Where a fused graph's epilogue goes when cuDNN does not run the graph as it is."""

from ...ops import Graph
from ...ops.conv.graph import is_classic
from ...ops.product import Product
from ...ops.tensor import packed
from ...program import CudnnStep, Program, framed
from .form import Form
from .remap import Side, index, remap


def split_program(graph: Graph) -> Program | None:
    """The bare product and then one kernel, with the engine still open. It changes no graph, so it is no form."""
    if not isinstance(plain := graph.plain, Product) or not (bare := plain.bare):
        return None
    if plain != graph:  # the kernel after it also reads and writes any slices, or makes the sums
        return framed(graph, Program.plain(bare, CudnnStep(0)), bare)
    return finished_by_a_kernel(plain, Form((), bare, bare.tensor_names, (), ())).program(constant_weights=False)


def fused(graph: Product, form: Form, any_epilogue: bool = False) -> Form:
    """A form of the bare graph, with the graph's epilogue added. `any_epilogue` is for a kernel that can apply it."""
    inner, result, epilogue = form.inner, graph.result, graph.epilogue
    if form.after or not isinstance(inner, Product) or inner.op != "conv" or not (any_epilogue or is_classic(epilogue)):
        return finished_by_a_kernel(graph, form)
    # The inner result is the same memory. If its channels are whole rounds of ours, it can take repeated vectors.
    rounds, rest = divmod(inner.result.shape[1], result.shape[1])
    if rest or inner.result.strides[1] != result.strides[1] or epilogue.count("sample"):
        return finished_by_a_kernel(graph, form)
    inner = inner.with_epilogue(epilogue)
    (first, second, last), terms, before = form.operands, [], form.before
    for operand, ours, theirs in zip(epilogue.operands, graph.operands, inner.operands):
        is_repeated = rounds > 1 and operand.kind == "channel"
        terms.append(f"{ours.name}'" if is_repeated else ours.name)
        if is_repeated:
            sides = Side(ours, (index("k"),)), Side(theirs._replace(name=terms[-1]), (index("round", "k"),))
            before = (*before, remap(*sides, {"round": rounds, "k": result.shape[1]}))
    others = (tensor.name for tensor in graph.outputs[1:])
    return form._replace(inner=inner, operands=(first, second, *terms, last, *others), before=before)


def finished_by_a_kernel(graph: Product, form: Form) -> Form:
    """The form with its epilogue in the kernel that moves the result into place, or else in a kernel of its own."""
    result = graph.result
    flat = Side(packed(result.name, (result.span,), result.dtype), (index("i"),))
    return form._replace(after=form.after or (remap(flat, flat, {"i": result.span}),), epilogue_of=graph)
