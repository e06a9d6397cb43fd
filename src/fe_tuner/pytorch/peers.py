"""What PyTorch would run in the place of a plan, which the plan must beat."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..ops import BUILDERS, Graph
from ..ops.framed.graph import INPUT, Framed
from ..ops.layer_norm.graph import Rows
from ..ops.norm.groups import Grouped
from ..ops.product import Product
from ..ops.summed.graph import Summed
from ..search.options import Options
from . import native
from .switches import restricted
from .tensors import empty, laid_out


class Peer(NamedTuple):
    """The work that a plan is timed against: eager's call or, if `compiled`, an imitation of Inductor's kernels.

    The imitation runs the bare product in `layout`. If it `finishes`, one pass over the result follows, as Inductor
    needs where the next kernel cannot apply the epilogue. With `upsampling`, it upsamples by those factors and then
    convolves, in the place of the graph's transposed convolution.
    """

    compiled: bool = False
    layout: str | None = None
    finishes: bool = False
    upsampling: tuple[int, ...] = ()

    def name(self, graph: Graph, benchmark: bool) -> str:
        """The name under which a comparison is stored."""
        words = [f"PyTorch {torch.__version__}" + (" with benchmark" if benchmark and "conv" in graph.op else "")]
        switches = restricted(Options(), graph)
        if switches.deterministic:
            words.append("deterministic")
        if not switches.tf32:
            words.append("no TF32")
        if self.product(graph) != graph or self.finishes:
            words.append("compiled")
        if self.layout and self.layout != graph.layout:
            words.append(self.layout)
        if self.upsampling:
            words.append("upsampled")
        if self.finishes:
            words.append("and one pass")
        return ", ".join(words)

    def product(self, graph: Any) -> Any:
        """The graph of the product that PyTorch would run."""
        if not (self.compiled and isinstance(graph := graph.plain, Product)):
            return graph
        op, settings = graph.op, (graph.bare or graph).arguments
        if op != "matmul":
            settings["layout"] = self.layout or ("nhwc" if len(settings["w"]) == 4 else graph.layout)
        if self.upsampling:
            (batch, channels, *sizes), (_, filters, *wider) = settings["x"], settings["w"]
            taps = [size - factor + 1 for size, factor in zip(wider, settings.pop("stride", self.upsampling))]
            padding = [(size - 1 - before, size - 1 - after) for size, (before, after) in zip(taps, graph.padding)]  # type: ignore[attr-defined]
            x = (batch, channels, *(size * factor for size, factor in zip(sizes, self.upsampling)))
            op, settings = "conv", settings | {"x": x, "w": (filters, channels, *taps), "padding": padding}
        return BUILDERS[op](**settings)

    def call(self, graph: Any, inputs: list[torch.Tensor]) -> Callable[[], object]:
        """The function to time, which runs on the graph's inputs or on copies of them."""
        if isinstance(graph, Grouped):
            return _norm_passes(graph, inputs)
        if isinstance(graph, Rows):
            return _layer_norm_passes(graph, inputs)
        if isinstance(graph, Framed):
            return self._call_after_a_pass(graph, inputs)
        if isinstance(graph, Summed):
            return self._call_before_sums(graph, inputs)
        theirs = self.product(graph)
        if not (self.upsampling or self.finishes):
            return native.prepared_call(theirs, list(map(laid_out, inputs, theirs.inputs)))
        x, w = inputs[0], empty(theirs.inputs[1], inputs[0].device).fill_(1 / graph.sum_length)
        x = x.contiguous() if theirs.layout == "nchw" else x
        whole = (given for operand, given in zip(graph.epilogue.operands, inputs[2:]) if operand.kind == "element")
        residual = next((laid_out(given, theirs.outputs[0]) for given in whole), None)
        if w.shape == inputs[1].shape:
            w.copy_(inputs[1])

        def run() -> None:
            image = functional.interpolate(x, scale_factor=self.upsampling) if self.upsampling else x
            y = native.product(theirs, laid_out(image, theirs.inputs[0]), w)
            if self.finishes:
                y.relu_() if residual is None else y.add_(residual)

        return run

    def _call_before_sums(self, graph: Summed, inputs: list[torch.Tensor]) -> Callable[[], object]:
        """One pass reads the product and the operands by element. If it `finishes`, it also writes the result."""
        bare = graph.inner.bare or graph.inner
        product = self._replace(finishes=False).call(bare, inputs[:2])
        others = [given for operand, given in zip(graph.sums.operands, inputs[2:]) if operand.kind == "element"]

        def run() -> None:
            y: Any = product()
            for tensor in (y, *others):
                tensor.sum()
            if self.finishes:
                y.zero_()

        return run

    def _call_after_a_pass(self, graph: Framed, inputs: list[torch.Tensor]) -> Callable[[], object]:
        """Inductor makes one pass to apply a prologue, or to close the gaps of x."""
        named = {wanted.name: tensor for wanted, tensor in zip(graph.inputs, inputs)}
        packed = [laid_out(named[wanted.name], wanted) for wanted in graph.plain.inputs]
        rest = self.call(graph.plain, packed)
        return (lambda: (packed[0].relu(), rest())) if INPUT in graph.copies_for(graph.plain) else rest


def _norm_passes(graph: Grouped, inputs: list[torch.Tensor]) -> Callable[[], object]:
    """One pass that adds up each group of each tensor that the sums need, and one that writes a result."""
    images = inputs[: 1 + graph.op.endswith("backward")]
    grouped = [each.unflatten(1, (graph.sample_groups, -1)) for each in images]
    within = (*[0] * (not graph.groups), *range(2, grouped[0].ndim))
    if len(images) == 1:
        return lambda: (torch.var_mean(grouped[0], within), images[0].relu())
    return lambda: ([each.sum(within) for each in grouped], torch.add(*images))


def _layer_norm_passes(graph: Rows, inputs: list[torch.Tensor]) -> Callable[[], object]:
    """PyTorch's own kernel. In the backward pass: one that writes dx, and one more for each tensor that sums need."""
    if graph.op == "layer_norm":
        return lambda: functional.layer_norm(inputs[0], graph.x[-1:])
    summed = inputs[: len(graph.outputs) - 1][:2]
    return lambda: (torch.add(*inputs[:2]), [each.flatten(0, -2).sum(0) for each in summed])
