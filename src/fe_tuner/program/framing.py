"""Makes a program for a graph with a prologue, slices or sums from a program for an inner graph."""

from ..ops import Computation, Graph
from ..ops.framed.graph import INPUT, Framed
from ..ops.framed.kernels import epilogue_kernel, kernels_after, kernels_before
from ..ops.summed.graph import Summed
from ..ops.summed.kernels import separate_kernels
from ..ops.wrapped import Wrapped
from .choice import Choice
from .steps import SEPARATE_EPILOGUE, CudnnStep, Program, on_copies

_SEPARATE_PROLOGUE = Choice.of("separate_prologue", "separate prologue")
_COPIED_SLICES = Choice.of("copied_slices", "copied slices")
_SEPARATE_SUMS = Choice.of("separate_sums", "separate sums")


def framed(graph: Computation, program: Program, inner: Graph | None = None) -> Program:
    """The program, between the kernels that make it one for the whole graph. A plain graph needs none.

    The program is for `inner`: by default the plain graph, or else its bare product, or all that follows the prologue.
    """
    if not isinstance(graph, Wrapped):
        return program
    inner = inner or graph.inner
    copies, is_bare = graph.copies_for(inner), inner == graph.inner.bare
    steps = [
        on_copies(
            step._replace(graph=inner, operands=inner.tensor_names)
            if isinstance(step, CudnnStep) and not step.graph
            else step,
            copies,
        )
        for step in program.steps
    ]
    once = sum(kernel.weights_only for kernel in program.kernels)  # which must stay the first step
    if isinstance(graph, Summed):
        after, partials = separate_kernels(graph, finishes=is_bare)
        before, temporaries, frame = [], [partials], [_SEPARATE_SUMS]
    else:
        assert isinstance(graph, Framed)
        after = [epilogue_kernel(graph, copies)] if is_bare else kernels_after(graph, copies)
        before, temporaries = kernels_before(graph, copies), [*copies.values()]
        has_prologue = not graph.prologue.is_empty
        has_copies = any(name != INPUT or not has_prologue for name in copies)
        frame = [_SEPARATE_PROLOGUE] * has_prologue + [_COPIED_SLICES] * has_copies
    return program._replace(
        steps=(*steps[:once], *before, *steps[once:], *after),
        temporaries=(*program.temporaries, *((tensor.name, tensor.nbytes) for tensor in temporaries)),
        frame=(*frame, *[SEPARATE_EPILOGUE] * is_bare),
        closing_steps=len(after),
    )


def in_place(graph: Graph) -> list[Program]:
    """Programs in which cuDNN itself reads and writes the slices, or applies the prologue. The engine is still open."""
    if not isinstance(graph, Framed):
        return []
    programs = [Program.plain(graph, CudnnStep(0))] if graph.is_in_cudnn else []
    if not graph.prologue.is_empty and (rest := graph.after_the_prologue) != graph.inner and rest.is_in_cudnn:
        programs.insert(0, framed(graph, Program.plain(rest, CudnnStep(0)), rest))
    return programs
