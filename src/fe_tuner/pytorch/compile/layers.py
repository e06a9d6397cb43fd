"""The operator `fe_tuner::layer`, which stands for one fused graph at whatever size it is called with."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...ops import Graph
from ...ops.tensor import Tensor, packed_strides
from .. import native, private
from ..memory import is_out_of_memory, warn_of_low_memory
from ..switches import no_autocast, numerics
from ..tensors import laid_out

Run = Callable[..., torch.Tensor]

_MOST_SIZES = 4096


class _ConstantAddresses(dict[int, dict[Any, Any]]):
    """Where constant tensors lie, each with what plans have made of it, for as long as any tensor there lives."""

    def __init__(self) -> None:
        super().__init__()
        self._holders: Counter[int] = Counter()  # each compilation of a model has its own alias of a weight

    def add(self, tensor: torch.Tensor) -> None:
        address = tensor.data_ptr()
        self._holders[address] += 1
        self.setdefault(address, {})
        weakref.finalize(tensor, self._release, address).atexit = False

    def _release(self, address: int) -> None:
        self._holders[address] -= 1
        if not self._holders[address]:
            del self._holders[address], self[address]


constant_addresses = _ConstantAddresses()


class Layer:
    """`example` is its graph at one size. `runner` gives its plan's call, if any, for a first input's shape and device.

    PyTorch runs it where there is no plan, or the plan finds no room.
    """

    def __init__(
        self, example: Graph, runner: Callable[[tuple[int, ...], torch.device], tuple[Run | None, bool]]
    ) -> None:
        self.example, self._runner, self._by_pytorch = example, runner, functools.partial(layer_by_pytorch, example)
        self._runs: dict[Any, Run] = {}

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        """The tensors must have the graph's dtypes and strides."""
        run = self._runs.get(key := (tensors[0].shape, numerics()))
        if run is None:
            run, lasts = self._runner(tuple(tensors[0].shape), tensors[0].device)
            run = run or self._by_pytorch
            if lasts and len(self._runs) < _MOST_SIZES:
                self._runs[key] = run
        try:
            return run(*tensors)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        warn_of_low_memory()
        return self._by_pytorch(*tensors)


layers: dict[str, Layer] = {}  # for good, since compiled code names them


def _wanted_strides(graph: Graph, tensor: Tensor, shape: Sequence[Any]) -> tuple[Any, ...]:
    """The tensor's strides at another size. Its own cannot tell their order where a dimension has size 1."""
    if graph.layout == "nhwc" and len(shape) > 2:
        return packed_strides(shape, [0, *range(2, len(shape)), 1])
    return packed_strides(shape, [1, 0] if graph.layout == "nt" and tensor.name == "b" else range(len(shape)))


def _laid_out(graph: Graph, given: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    return laid_out(given, tensor._replace(shape=given.shape, strides=_wanted_strides(graph, tensor, given.shape)))


def layer_by_pytorch(graph: Graph, *tensors: torch.Tensor) -> torch.Tensor:
    """Run the graph at the tensors' size, which may be another than its own."""
    with torch.no_grad(), no_autocast(tensors[0].device):
        return _laid_out(graph, native.layer(graph, *tensors), graph.outputs[0])


def run_layer(name: str, inputs: list[torch.Tensor], order: list[int]) -> torch.Tensor:
    graph = layers[name].example
    result = layers[name](*map(functools.partial(_laid_out, graph), inputs, graph.inputs))
    return result.new_empty_strided(result.shape, packed_strides(result.shape, order)).copy_(result)


def _fake(name: str, inputs: list[torch.Tensor], order: list[int]) -> torch.Tensor:
    graph = layers[name].example
    if all(isinstance(size, int) for size in inputs[0].shape) and inputs[0].shape == graph.inputs[0].shape:
        shape = graph.outputs[0].shape
    else:
        shape = native.layer(graph, *inputs).shape
    return inputs[0].new_empty_strided(shape, packed_strides(shape, order))


# To the graph, the result has the strides that eager gives, so views, `as_strided` and other people's kernels stay
# right. Only Inductor's buffer is channels last, as it is for Inductor's own convolutions.
_library = torch.library.Library("fe_tuner", "FRAGMENT")
_library.define("layer(str name, Tensor[] inputs, int[] order) -> Tensor", tags=(torch.Tag.flexible_layout,))
_library.impl("layer", run_layer, "CompositeExplicitAutograd")
torch.library.register_fake("fe_tuner::layer", _fake, lib=_library)
LAYER = torch.ops.fe_tuner.layer.default


def is_layer(node: fx.Node) -> bool:
    return node.target is LAYER


def _lower(name: str, inputs: list[Any], order: list[int]) -> Any:
    inductor, graph = private.inductor(), layers[name].example
    if any(getattr(inductor.state.graph, other, True) for other in ("cpp_wrapper", "fx_wrapper")):
        return inductor.fallback(LAYER, add_to_fallback_set=False)(name, inputs, order)
    result = inductor.state.graph.current_node.meta["val"]
    shape = [size if isinstance(size, int) else size.node.expr for size in result.shape]
    layout = inductor.FixedLayout(result.device, result.dtype, shape, _wanted_strides(graph, graph.outputs[0], shape))
    operands = [
        inductor.require_strides(box, _wanted_strides(graph, wanted, box.get_size()))
        for box, wanted in zip(inputs, graph.inputs, strict=True)
    ]
    call = f"extern_kernels.fe_tuner_layer({name!r})"
    return inductor.box(
        inductor.ExternKernelAlloc(layout, list(map(inductor.realize, operands)), python_kernel_name=call)
    )


if _inductor := private.inductor():
    _inductor.extern_kernels.fe_tuner_layer = layers.__getitem__
    _inductor.register(LAYER, type_promotion_kind=None)(_lower)
