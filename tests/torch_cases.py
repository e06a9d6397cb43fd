"""Single calls of PyTorch's functions, in the ways that models make them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn import functional

from fe_tuner import ArgumentError
from fe_tuner.pytorch import native
from fe_tuner.pytorch.choose import Choice
from fe_tuner.pytorch.eager.routes import Route
from fe_tuner.pytorch.tensors import copied, fits

ATTENTION = "scaled_dot_product_attention"


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Case(NamedTuple):
    function: str
    shapes: list
    settings: dict
    view: Callable = lambda *tensors: tensors

    def arguments(self, device, dtype):
        generator = torch.Generator().manual_seed(0)
        tensors = (torch.randn(shape, generator=generator).bfloat16().to(device, dtype) for shape in self.shapes)
        return self.view(*(tensor.requires_grad_() for tensor in tensors)), self.settings


def _padding_mask(q, k, v, bias):
    """As transformers makes it: the lowest finite value, and on the left, so that some rows have nothing else."""
    mask = torch.zeros_like(bias).masked_fill(bias > 1, torch.finfo(bias.dtype).min)
    mask[0, :, 5] = torch.finfo(bias.dtype).min
    return q, k, v, mask


CALLS = {
    "channels last": Case(
        "conv2d",
        [(4, 14, 14, 32), (16, 32, 3, 3), (16,)],
        {"stride": [2], "padding": (1, 0)},
        lambda x, w, bias: (x.permute(0, 3, 1, 2), w, bias),
    ),
    "same padding, even filter": Case("conv1d", [(3, 8, 21), (12, 4, 4)], {"padding": "same", "groups": 2}),
    "no batch": Case("conv2d", [(8, 9, 9), (8, 8, 3, 3), (8,)], {"dilation": 2}),
    "misaligned": Case("conv3d", [(3, 3, 5, 5, 5), (8, 3, 3, 1, 3)], {}, lambda x, w: (x[1:], w)),
    "transposed": Case(
        "conv_transpose2d",
        [(2, 16, 7, 6), (16, 4, 3, 3), (8,)],
        {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
    ),
    "packed heads": Case(
        ATTENTION, [(2, 70, 3, 4, 64)], {"is_causal": True}, lambda qkv: qkv.permute(2, 0, 3, 1, 4).unbind()
    ),
    "grouped queries": Case(
        ATTENTION, [(2, 4, 33, 64), (2, 2, 80, 64), (2, 2, 80, 64)], {"enable_gqa": True, "scale": 0.1}
    ),
    "repeated mask": Case(
        ATTENTION,
        [(2, 4, 48, 64)] * 3 + [(2, 1, 1, 48)],
        {},
        lambda q, k, v, mask: (q, k, v, (mask < 1).expand(2, 4, 48, 48)),
    ),
    "learned bias": Case(ATTENTION, [(2, 4, 48, 64)] * 3 + [(4, 48, 48)], {}),
    "three dimensions": Case(ATTENTION, [(4, 48, 64)] * 3, {}),
}
PADDING_MASK = Case(ATTENTION, [(2, 4, 48, 64)] * 3 + [(2, 1, 48, 48)], {}, _padding_mask)

BETWEEN_LAYERS = {
    "group norm": lambda x: functional.group_norm(x, 2),
    "instance norm": functional.instance_norm,
    "pixel shuffle": torch.nn.PixelShuffle(2),
    "channel shuffle": torch.nn.ChannelShuffle(2),
    "zeros": torch.nn.ZeroPad2d(1),
    "reflection": torch.nn.ReflectionPad2d(1),
    "replication": lambda x: functional.pad(x, (1, 1, 1, 1), "replicate"),
    "roll": lambda x: torch.roll(x, 1, 2),
    "upsampling": torch.nn.Upsample(scale_factor=2),
}


def gradients(result, tensors):
    """The result, then its gradients, for an upstream gradient that is not laid out like it."""
    upstream = torch.randn(result.shape[::-1], generator=torch.Generator().manual_seed(1)).bfloat16().to(result)
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, wanted, upstream.permute(*range(result.ndim)[::-1]))]


class StandInPlan:
    """Takes a plan's place on the CPU. `compute(graph, *inputs)` gives its results."""

    def __init__(self, graph, compute=native.convolution):
        self.graph, self._compute = graph, compute
        self._device, self._callers = SimpleNamespace(ordinal=0), [self]

    def __call__(self, *tensors):
        if not all(map(fits, tensors, self.graph.inputs)):
            raise ArgumentError("an input does not fit the graph")
        return self._run(*tensors)

    def unchecked(self, library, otherwise, constants):
        return self._run

    def _run(self, *tensors):
        assert all(map(fits, tensors, self.graph.inputs)), self.graph
        found = self._compute(self.graph, *tensors)
        results = tuple(map(copied, found if isinstance(found, tuple | list) else [found], self.graph.outputs))
        return results[0] if len(results) == 1 else results


def with_stand_in_plans(call, tensors, passes, eager=True, compute=native.convolution):
    """A route on which these passes have stand-ins for plans, so that routes can be tested with no GPU."""
    plans = {name: StandInPlan(call.graphs[name], compute) for name in passes}
    return Route(call, {name: Choice(plans.get(name), "") for name in call.graphs}, tensors, eager)
