"""The operator `fe_tuner::run`, and `Layer`, which runs its graphs. The backend and eager mode both use them."""

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import ArgumentError
from ..gpu.runtime.arrays import torch_library
from ..gpu.runtime.branches import Branch, offered
from ..gpu.runtime.calls import Constants
from ..ops import Graph
from ..ops.graph import digest
from ..ops.tensor import Tensor, channels_last_strides, packed_strides, pitch_of
from ..plans.plan import GraphPlan, unchecked_call
from . import native
from .switches import no_autocast, numerics
from .tensors import copied, laid_out, with_strides

Run = Callable[..., Any]  # takes a graph's inputs, and returns its output, or a tuple of several. It may ignore `out`
Choose = Callable[[tuple[int, ...], torch.device], tuple[Run | None, bool]]

_MOST_SIZES = 4096
_OUT_OF_MEMORY = 2  # the status in CUDA's runtime and in its driver


class Layer:
    """Runs a graph on its plan, or on PyTorch where it has no plan or the plan finds no room.

    `choose(shape, device)` is asked for each shape of the first input and each setting of PyTorch's switches. It
    returns the plan's call or None, and whether that answer may be kept. A `resizable` layer also takes other sizes
    than those of `graph`. One that `keeps_strides` takes and gives those of the traced call, and has its own fallback.
    """

    def __init__(self, graph: Graph, choose: Choose, resizable: bool = False, keeps_strides: bool = False) -> None:
        self.graph, self.resizable, self.keeps_strides, self._choose = graph, resizable, keeps_strides, choose
        self._runs: dict[Any, Run] = {}

    def __call__(self, *tensors: torch.Tensor, **out: torch.Tensor) -> Any:
        """The hot path. The tensors must have the graph's dtypes, and the strides that `strides_at` gives."""
        run = self._runs.get(key := (tensors[0].shape, numerics()))
        if run is None:
            run, lasts = self._choose(tuple(tensors[0].shape), tensors[0].device)
            run = run or functools.partial(by_pytorch, self.graph)
            if lasts and len(self._runs) < _MOST_SIZES:
                self._runs[key] = run
        try:
            return run(*tensors, **out)
        except (RuntimeError, MemoryError) as error:
            if self.keeps_strides or not (is_out_of_memory(error) and native.can_run(self.graph)):
                raise
        warn_of_low_memory()
        return by_pytorch(self.graph, *tensors)

    def into(self, buffer: torch.Tensor, part: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        """Leave the result in `part`, which is an aligned slice of the buffer. Returns the buffer."""
        if (result := self(*tensors, out=part)) is not part:
            part.copy_(result)
        return buffer

    def begin(self, *tensors: torch.Tensor) -> tuple[Any, Branch]:
        """A call that, in a CUDA graph, runs beside all that is launched until `end`."""
        token = offered.set(branch := Branch([tensor.data_ptr() for tensor in tensors]))
        try:
            return self(*tensors), branch
        except BaseException:
            branch.join()
            raise
        finally:
            offered.reset(token)

    def end(self, begun: tuple[Any, Branch], *tensors: torch.Tensor) -> Any:
        """The call's result. It takes the tensors again, so that compiled code does not reuse them any sooner."""
        begun[1].join()
        return begun[0]


layers: dict[str, Layer] = {}  # never emptied, since compiled code calls them by name


def layer_name(identity: Any, device: torch.device, owner: str) -> str:
    """A name for a layer that is the same in every process. `identity` is JSON data with the graph's key."""
    return f"{digest(identity)[:16]}-{device.index}-{owner}"


def checked_call(plan: GraphPlan, *tensors: torch.Tensor) -> Any:
    """Call the plan. If it refuses the tensors, as it does a view at an odd address, call it on copies."""
    try:
        return plan(*tensors)
    except ArgumentError:
        return plan(*(copied(tensor.detach(), wanted) for tensor, wanted in zip(tensors, plan.graph.inputs)))


def quick_call(plan: GraphPlan, constants: Constants | None = None) -> Run:
    """A call of the plan that checks only addresses. A filter whose address is in `constants` is prepared once."""
    return unchecked_call(plan, torch_library(), functools.partial(checked_call, plan), constants)


def by_pytorch(graph: Graph, *tensors: torch.Tensor, out: torch.Tensor | None = None) -> Any:
    """Run the graph with PyTorch at the tensors' size, and give the results the strides that a plan would."""
    with torch.no_grad(), no_autocast(tensors[0].device):
        results = _in_layout(graph, _as_list(native.layer(graph, *tensors)), graph.outputs)
    return results[0] if len(results) == 1 else tuple(results)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether PyTorch, CuPy's pool or CUDA raised the error for want of GPU memory."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or getattr(error, "status", 0) == _OUT_OF_MEMORY


@functools.cache
def warn_of_low_memory() -> None:
    logging.getLogger("fe_tuner").warning(
        "a plan found too little free GPU memory, and PyTorch ran its call; max_workspace avoids such plans"
    )


def strides_at(graph: Graph, tensor: Tensor, shape: Sequence[Any]) -> tuple[Any, ...]:
    """The strides that one of the graph's tensors has when its shape is `shape`, which may be symbolic."""
    if _has_shape(tensor, shape):
        return tensor.strides
    if tensor.is_slice:
        return channels_last_strides(shape, pitch_of(tensor))
    # The tensor's own strides do not show the order of dimensions of size 1.
    if graph.layout == "nhwc" and len(shape) > 2:
        return channels_last_strides(shape, shape[1])
    return packed_strides(shape, range(len(shape)))


def _has_shape(tensor: Tensor, shape: Sequence[Any]) -> bool:
    # Comparing a SymInt would tie the compiled code to its present value.
    return not any(isinstance(size, torch.SymInt) for size in shape) and tuple(shape) == tensor.shape


def _in_layout(graph: Graph, given: Sequence[torch.Tensor], wanted: Sequence[Tensor]) -> list[torch.Tensor]:
    return [
        laid_out(tensor, own._replace(shape=tensor.shape, strides=strides_at(graph, own, tensor.shape)))
        for tensor, own in zip(given, wanted, strict=True)
    ]


def _as_list(results: Any) -> list[torch.Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _result_strides(graph: Graph, shapes: Sequence[Sequence[Any]], orders: list[int]) -> list[tuple[Any, ...]]:
    if not orders:
        return [strides_at(graph, output, shape) for output, shape in zip(graph.outputs, shapes)]
    axes = iter(orders)
    return [packed_strides(shape, list(itertools.islice(axes, len(shape)))) for shape in shapes]


def run_layer(name: str, inputs: list[torch.Tensor], orders: list[int]) -> list[torch.Tensor]:
    """The operator: run the layer `name` on inputs with any strides, and return all of its graph's outputs.

    `orders` has each output's dimensions in turn, from the outermost in memory. If it is empty, the outputs have the
    graph's own strides.
    """
    graph = (layer := layers[name]).graph
    with torch.no_grad():
        results = _as_list(layer(*inputs if layer.keeps_strides else _in_layout(graph, inputs, graph.inputs)))
        return list(map(with_strides, results, _result_strides(graph, [each.shape for each in results], orders)))


def _fake(name: str, inputs: list[torch.Tensor], orders: list[int]) -> list[torch.Tensor]:
    graph = layers[name].graph
    shapes = [output.shape for output in graph.outputs]
    if layers[name].resizable and not all(map(_has_shape, graph.inputs, (each.shape for each in inputs))):
        shapes = [result.shape for result in _as_list(native.layer(graph, *inputs))]
    return [
        inputs[0].new_empty_strided(shape, strides, dtype=getattr(torch, output.dtype))
        for output, shape, strides in zip(graph.outputs, shapes, _result_strides(graph, shapes, orders))
    ]


_library = torch.library.Library("fe_tuner", "FRAGMENT")


def define(name: str, signature: str, run: Run, fake: Run | None = None, tags: Sequence[torch.Tag] = ()) -> Any:
    """A new operator of ours, for every device. `fake` takes the place of `run` on tensors that have no data."""
    _library.define(name + signature, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fe_tuner::{name}", fake or run, lib=_library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.fe_tuner, packet), overload or "default")


_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
RUN = define("run", "(str name, Tensor[] inputs, int[] orders) -> Tensor[]", run_layer, _fake, _TAGS)
