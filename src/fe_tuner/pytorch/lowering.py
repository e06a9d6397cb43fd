"""Makes Inductor's code call layers directly, since the dispatcher would cost more than the launch.

It is apart from `op.py`, because Inductor takes seconds to import and eager mode does not need it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..ops.tensor import Tensor, channels_last_strides
from . import private
from .op import RUN, Run, define, layers, strides_at

aten = torch.ops.aten

# Inductor may view a buffer whose strides it has padded, and then lay it out unpadded. The view reads wrong elements.
NO_PADDING = {"comprehensive_padding": False}

# Inductor's C++ wrapper crashes on an operator that returns a list of one tensor, so there this overload stands in.
_RUN_SINGLE = define("run.single", "(str name, Tensor[] inputs, int[] orders) -> Tensor", lambda *given: RUN(*given)[0])

# Gives x's node other strides, and its buffer too if it `moves`. It is a view, since Inductor may make no copy.
RESTRIDE = define(
    "restride",
    "(Tensor(a) x, int[] strides, bool moves) -> Tensor(a)",
    lambda x, strides, moves: aten.alias(x),
    lambda x, strides, moves: x.as_strided(x.shape, strides, 0),
)

# RUN in two halves, between which other nodes may run at the same time. Unless Inductor lowers them, END does it all.
BEGIN = define("begin", "(str name, Tensor[] inputs) -> Tensor[]", lambda *_: [])
END = define(
    "end", "(str name, Tensor[] inputs, int[] orders, Tensor[] begun) -> Tensor[]", lambda *given: RUN(*given[:3])
)
_BEGUN = "fe_tuner_begun"  # a key of a node's meta, from its lowering to that of its END


def _new_buffer(part: torch.Tensor, buffer: torch.Tensor | None, start: int, channels: int) -> torch.Tensor:
    shape = (part.shape[0], channels, *part.shape[2:])
    return part.new_empty_strided(shape, channels_last_strides(shape, channels))


def _placed(part: torch.Tensor, buffer: torch.Tensor | None, start: int, channels: int) -> torch.Tensor:
    result = _new_buffer(part, buffer, start, channels)
    if buffer is not None:
        result.copy_(buffer)
    result.narrow(1, start, part.shape[1]).copy_(part)
    return result


def placing(run: Run) -> Run:
    """RUN_INTO's definition, from a way to do RUN's work."""

    def run_into(name: str, inputs: list[torch.Tensor], *where: Any) -> torch.Tensor:
        return PLACE(run(name, inputs, [])[0], *where)

    return run_into


# These give a channels-last buffer with a part from the channel `start` on: a tensor, or a layer's result. With no
# buffer, the other channels have no values. Lowered, they write in place, so no channel may be written twice.
_WHERE = "Tensor? buffer, int start, int channels) -> Tensor"
PLACE = define("place", f"(Tensor part, {_WHERE}", _placed, _new_buffer)
RUN_INTO = define("run_into", f"(str name, Tensor[] inputs, {_WHERE}", placing(RUN))


@functools.cache
def register() -> None:
    """Tell Inductor how to compile the operators."""
    if inductor := private.inductor():
        inductor.extern_kernels.fe_tuner = layers.__getitem__
        inductor.register(RUN, type_promotion_kind=None)(_lower)
        inductor.register(BEGIN, type_promotion_kind=None)(_lower_begin)
        inductor.register(END, type_promotion_kind=None)(_lower_end)
        inductor.register(RESTRIDE, type_promotion_kind=None)(_lower_restride)
        inductor.register(PLACE, type_promotion_kind=None)(_lower_place)
        inductor.register(RUN_INTO, type_promotion_kind=None)(_lower_into)
        inductor.on_pattern(inductor.Call(RUN), pass_dict=inductor.last_passes[-1])(_forbid_padding)


def _lower(name: str, inputs: list[Any], orders: list[int]) -> Any:
    """Lower the operator to a direct call on buffers with the graph's own strides.

    `orders` holds only for the FX graph, where it keeps views and `as_strided` right. Inductor makes the node's readers
    follow the buffer, as it does after its own convolutions.
    """
    inductor = private.inductor()
    if _calls_python():
        return _call(name, "", _operands(name, inputs))
    if len(layers[name].graph.outputs) == 1:
        return [inductor.fallback(_RUN_SINGLE, add_to_fallback_set=False)(name, inputs, orders)]
    return inductor.fallback(RUN, add_to_fallback_set=False)(name, inputs, orders)


def _lower_begin(name: str, inputs: list[Any]) -> list[Any]:
    if _calls_python():
        inductor, operands = private.inductor(), _operands(name, inputs)
        begun = _kernel(name, ".begin", inductor.MultiOutputLayout(device=operands[0].get_device()), operands)
        inductor.state.graph.current_node.meta[_BEGUN] = [begun, *operands]
    return []


def _lower_end(name: str, inputs: list[Any], orders: list[int], begun: list[Any]) -> Any:
    if not _calls_python():
        return _lower(name, inputs, orders)
    return _call(name, ".end", private.inductor().state.graph.current_node.args[3].meta.pop(_BEGUN))


def _lower_place(part: Any, buffer: Any, start: int, channels: int) -> Any:
    buffer, room = _room(buffer, start, part.get_size()[1])
    private.compiler().lowerings[aten.copy_.default](room, part)
    return buffer


def _lower_into(name: str, inputs: list[Any], buffer: Any, start: int, channels: int) -> Any:
    """The call returns its buffer, which Inductor takes for new memory. So that must not reuse either."""
    inductor, operands = private.inductor(), _operands(name, inputs)
    buffer, room = map(inductor.realize, _room(buffer, start, layers[name].graph.outputs[0].shape[1]))
    layout = inductor.FixedLayout(buffer.get_device(), buffer.get_dtype(), buffer.get_size(), buffer.get_stride())
    call = _kernel(name, ".into", layout, [buffer, room, *operands])
    inductor.state.graph.never_reuse_buffers.update([buffer.get_name(), call.get_name()])
    return inductor.box(call)


def _room(buffer: Any, start: int, count: int) -> tuple[Any, Any]:
    """The buffer of the node that is being lowered, and the slice of it for a part."""
    lowerings, traced = private.compiler().lowerings, private.inductor().state.graph.current_node.meta["val"]
    shape, strides = _expressions(traced.shape), _expressions(traced.stride())
    if buffer is None:
        buffer = lowerings[aten.empty_strided.default](shape, strides, dtype=traced.dtype, device=traced.device)
    return buffer, lowerings[aten.slice.Tensor](buffer, 1, start, start + count)


def can_write_in_place() -> bool:
    """Whether Inductor, with its present settings, can lower PLACE and RUN_INTO."""
    config = private.compiler().config
    others = ("cpp_wrapper", "fx_wrapper", "memory_planning")
    return bool(private.inductor()) and not any(getattr(config, name, False) for name in others)


def _calls_python() -> bool:
    """Whether the code that Inductor is writing can call a layer itself."""
    return not any(getattr(private.inductor().state.graph, other, True) for other in ("cpp_wrapper", "fx_wrapper"))


def _strides(name: str, wanted: Tensor, traced: torch.Tensor) -> Sequence[Any]:
    if layers[name].keeps_strides:
        return _expressions(traced.stride())
    return strides_at(layers[name].graph, wanted, _expressions(traced.shape))


def _operands(name: str, inputs: list[Any]) -> list[Any]:
    inductor = private.inductor()
    nodes = inductor.state.graph.current_node.args[1]
    return [
        inductor.realize(inductor.require_strides(box, _strides(name, wanted, given.meta["val"])))
        for box, wanted, given in zip(inputs, layers[name].graph.inputs, nodes, strict=True)
    ]


def _kernel(name: str, method: str, layout: Any, arguments: list[Any]) -> Any:
    function = f"extern_kernels.fe_tuner({name!r}){method}"
    return private.inductor().ExternKernelAlloc(layout, arguments, python_kernel_name=function)


def _call(name: str, method: str, arguments: list[Any]) -> list[Any]:
    """The buffers of the layer's outputs."""
    inductor = private.inductor()
    results = inductor.state.graph.current_node.meta["val"]
    layouts = [
        inductor.FixedLayout(result.device, result.dtype, _expressions(result.shape), _strides(name, output, result))
        for result, output in zip(results, layers[name].graph.outputs, strict=True)
    ]
    if len(layouts) == 1:
        return [inductor.box(_kernel(name, method, layouts[0], arguments))]
    call = _kernel(name, method, inductor.MultiOutputLayout(device=layouts[0].device), arguments)
    call.outputs = [inductor.MultiOutput(layout, call, [(tuple, place)]) for place, layout in enumerate(layouts)]
    return list(map(inductor.box, call.outputs))


def _lower_restride(x: Any, strides: list[int], moves: bool) -> Any:
    return private.inductor().require_strides(x, strides) if moves else x


def _expressions(sizes: Sequence[Any]) -> list[Any]:
    return [size if isinstance(size, int) else size.node.expr for size in sizes]


def _forbid_padding(match: Any, *args: Any, **kwargs: Any) -> None:
    """Mark every node of a graph that has a layer as not to be padded.

    This is for an accelerated model under plain `torch.compile`, where `NO_PADDING` cannot be set. It does not replace
    that setting, because it does not run if Inductor's `pattern_matcher` is off.
    """
    if not match.graph.output_node().meta.get(private.DISLIKES_PADDING):
        for node in match.graph.nodes:
            node.meta[private.DISLIKES_PADDING] = True
