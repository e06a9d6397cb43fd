"""Has inductor's code call a plan as it calls its own kernels. The dispatcher would cost more than the launch."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from .routes import Route


def lower_directly(operator: Any, routes: Mapping[str, Route]) -> None:
    """`operator` takes a key of `routes`, the name of a pass, and that pass's inputs."""
    from torch._inductor import ir, lowering, select_algorithm
    from torch._inductor.virtualized import V

    def runner(request: str, name: str) -> Callable[..., torch.Tensor]:
        return routes[request].unchecked(name)

    def lower(request: str, name: str, inputs: list[Any]) -> Any:
        graph = routes[request].call.graphs[name]
        if len(graph.outputs) > 1 or V.graph.cpp_wrapper or V.graph.fx_wrapper:
            return lowering.fallback_handler(operator, add_to_fallback_set=False)(request, name, inputs)
        [result] = graph.outputs
        layout = ir.FixedLayout(inputs[0].get_device(), getattr(torch, result.dtype), result.shape, result.strides)
        inputs = [
            ir.ExternKernel.require_exact_strides(ir.ExternKernel.realize_input(tensor), wanted.strides)
            for tensor, wanted in zip(inputs, graph.inputs, strict=True)
        ]
        call = f"extern_kernels.fe_tuner({request!r}, {name!r})"
        return [ir.TensorBox.create(ir.ExternKernelAlloc(layout, inputs, python_kernel_name=call))]

    select_algorithm.extern_kernels.fe_tuner = cache(runner)
    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
