"""Makes Inductor's code call plans directly, since the dispatcher would cost more than the launch."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from . import private
from .eager.routes import Route


def lower_directly(operator: Any, routes: Mapping[str, Route]) -> None:
    """Register the lowering of `operator`, which takes a key of `routes`, the name of a pass, and its inputs."""
    if not (inductor := private.inductor()):
        return

    def lower(request: str, name: str, inputs: list[Any]) -> Any:
        graph = routes[request].call.graphs[name]
        writes_python = not any(getattr(inductor.state.graph, other, True) for other in ("cpp_wrapper", "fx_wrapper"))
        if not writes_python:
            return inductor.fallback(operator, add_to_fallback_set=False)(request, name, inputs)
        device = inputs[0].get_device()
        layouts = [inductor.FixedLayout(device, getattr(torch, y.dtype), y.shape, y.strides) for y in graph.outputs]
        inputs = [inductor.require_strides(inductor.realize(t), want.strides) for t, want in zip(inputs, graph.inputs)]
        call = f"extern_kernels.fe_tuner({request!r}, {name!r})"
        if len(layouts) == 1:
            return [inductor.box(inductor.ExternKernelAlloc(layouts[0], inputs, python_kernel_name=call))]
        whole = inductor.ExternKernelAlloc(inductor.MultiOutputLayout(device=device), inputs, python_kernel_name=call)
        whole.outputs = [inductor.MultiOutput(layout, whole, [(tuple, place)]) for place, layout in enumerate(layouts)]
        return list(map(inductor.box, whole.outputs))

    inductor.extern_kernels.fe_tuner = cache(lambda request, name: routes[request].unchecked(name))
    inductor.register(operator, type_promotion_kind=None)(lower)
    inductor.on_pattern(inductor.Call(operator), pass_dict=inductor.last_passes[-1])(_forbid_padding)


def _forbid_padding(match: Any, *args: Any, **kwargs: Any) -> None:
    """Keep Inductor from padding strides in a graph that has a plan, as it does by itself before its own convolutions.

    It may reshape a buffer that it has padded, and lay the buffer out without the padding after all. The view then
    reads the wrong elements, and past the end.
    """
    if not match.graph.output_node().meta.get("dislike_padding"):
        for node in match.graph.nodes:
            node.meta["dislike_padding"] = True
