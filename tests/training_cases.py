"""Small models, one for each thing that the backend fuses in training, and the graphs that it should make of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from backend_cases import Net, conv, randomized
from random_models import Drawn
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    layers: list  # some of its graphs: the op, and arguments that it must have
    shape: tuple = (3, 8, 9, 7)

    def drawn(self, dtype=torch.float32, autocast=None, channels_last=False):
        torch.manual_seed(0)
        model = Net(lambda net, x: (net.part(x),), part=randomized(self.build()))
        inputs = [torch.randn(self.shape) for _ in range(2)]
        return Drawn(model, inputs, dtype, autocast, channels_last, "training", "changed", False, False)


def has_layers(graphs, wanted):
    def fits(graph, op, some):
        return graph.op == op and {name: graph.arguments.get(name) for name in some} == some

    return all(any(fits(graph, *layer) for graph in graphs) for layer in wanted)


def normed(inputs=8, outputs=8, size=3, **settings):
    return nn.Sequential(conv(inputs, outputs, size, bias=False, **settings), nn.BatchNorm2d(outputs))


def _residual_block(net, x):
    y = net.second(F.relu(net.first(x), inplace=True))
    y += net.shortcut(x)
    return F.relu(y, inplace=True)


def residual_block(inputs=8, outputs=8, stride=1):
    shortcut = nn.Identity() if (inputs, stride) == (outputs, 1) else normed(inputs, outputs, 1, stride=stride)
    parts = {"first": normed(inputs, outputs, stride=stride), "second": normed(outputs, outputs)}
    return Net(_residual_block, shortcut=shortcut, **parts)


def _squeeze_and_excite(net, x):
    y = F.hardswish(net.first(x))
    return net.second(y * F.hardsigmoid(net.gate(y.mean((2, 3), keepdim=True))))


def diffusion_block():
    def forward(net, x):
        y = net.stem(x)
        return y + net.last(F.silu(net.norm(y)))

    return Net(forward, stem=conv(8, 8), norm=nn.GroupNorm(2, 8), last=conv(8, 8))


def _vocoder(net, x):
    y = net.up(x)
    y = y + net.second(F.leaky_relu(net.first(F.leaky_relu(y, 0.1)), 0.1))
    return net.last(F.leaky_relu(y, 0.1))


def _convnext(net, x):
    y = net.narrow(F.gelu(net.widen(net.depthwise(x).permute(0, 2, 3, 1))))
    return x + y.permute(0, 3, 1, 2)


def _normed_over_channels(net, x):
    y = net.norm(net.first(x).permute(0, 2, 3, 1))
    return net.second(y.permute(0, 3, 1, 2))


def _reads_its_statistics(net, x):
    y = net.norm(net.conv(x))
    return F.relu(y + (x * net.norm.running_mean.clone().sum() * 0).to(y.dtype))


def _frozen(model):
    model[0].requires_grad_(False)
    return model


class _FrozenNorm(nn.BatchNorm2d):
    """It keeps to its running statistics in training too."""

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class _ScaledGradient(torch.autograd.Function):
    """Only its backward pass scales the layer's result for each channel."""

    @staticmethod
    def forward(ctx, y, scale):
        ctx.save_for_backward(y, scale)
        return y.cumsum(-1)

    @staticmethod
    def backward(ctx, gradient):
        y, scale = ctx.saved_tensors
        return y * scale * gradient, None


def _with_frozen_norms(learns):
    def block():
        norm = _FrozenNorm(8).requires_grad_(learns)
        return Net(lambda net, x: F.relu(net.norm(net.conv(x)) + x), conv=conv(8, 8, bias=False), norm=norm)

    return nn.Sequential(conv(8, 8), block(), block(), conv(8, 8))  # the first gives the residuals autocast's dtype


def _bottleneck(net, x):
    return F.relu(net.shortcut(x) + net.third(F.relu(net.second(F.relu(net.first(x))))))


def bottleneck(inputs=8, outputs=32):
    parts = {"first": normed(inputs, 8, 1), "second": normed(), "third": normed(8, outputs, 1)}
    return Net(_bottleneck, shortcut=nn.Identity() if inputs == outputs else normed(inputs, outputs, 1), **parts)


def _pooled_branch(net, x):
    y = F.relu(net.first(x))
    return net.pooled(y.mean((2, 3), keepdim=True)) + y.flip(-1)


RELU = {"gradient": "where(y, dy, 0)"}
CASES = {
    "residual blocks": Case(
        lambda: nn.Sequential(residual_block(8, 16, 2), residual_block(16, 16), conv(16, 8)),
        [
            ("batch_norm", {"activation": "relu"}),
            ("batch_norm", {"epilogue": "relu(y + a1)"}),
            ("batch_norm_backward", RELU),
            ("batch_norm_backward", {"gradient": "where(a2, dy + a1, 0)", "keep_gradient": True}),
            ("conv_dgrad", {"layout": "nhwc"}),
        ],
    ),
    "squeeze and excite": Case(
        lambda: Net(_squeeze_and_excite, first=normed(groups=8), gate=conv(8, 8, 1), second=conv(8, 8)),
        [
            ("batch_norm", {"activation": "hardswish"}),
            ("batch_norm_backward", {"operands": {"a1": "sample", "a2": "sample"}}),
        ],
    ),
    "a diffusion block": Case(
        diffusion_block,
        [
            ("group_norm", {"activation": "silu", "stats": True}),
            ("group_norm_backward", {"residual": True, "dx_sum": True}),
        ],
    ),
    "instance norm in 3-D": Case(
        lambda: nn.Sequential(nn.Conv3d(4, 6, 3), nn.InstanceNorm3d(6), nn.LeakyReLU(), nn.Conv3d(6, 4, 1)),
        [("group_norm_backward", {"groups": 6, "affine": False, "gradient": "dy * where(y, 1, 0.01)"})],
        (2, 4, 5, 6, 7),
    ),
    "a vocoder": Case(
        lambda: Net(
            _vocoder,
            up=nn.ConvTranspose1d(16, 8, 4, 2, 1),
            **{name: nn.Conv1d(8, 8, 3, padding=2, dilation=2) for name in ("first", "second", "last")},
        ),
        [
            ("conv_transpose", {"epilogue": "y + a1, leaky_relu(y + a1, 0.1)"}),
            ("conv", {"activation": "leaky_relu"}),
            ("conv_transpose", {"epilogue": "y * where(a1, 1, 0.1)"}),
        ],
        (2, 16, 21),
    ),
    "a strided layer after ReLU": Case(
        lambda: nn.Sequential(conv(), nn.ReLU(), conv(16, 8, stride=2)),
        [("conv_transpose", {"epilogue": "where(a1, y, 0)", "output_padding": [1, 0]})],
        (3, 8, 10, 7),
    ),
    "upsampling": Case(
        lambda: nn.Sequential(nn.Upsample(scale_factor=2), conv(), nn.ReLU(), conv(16, 8)),
        [
            ("conv_transpose", {"w": [8, 16, 4, 4], "activation": "relu"}),
            ("conv_wgrad", {"w": [8, 16, 4, 4]}),
            ("conv", {"w": [8, 16, 4, 4]}),
        ],
    ),
    "linear layers round GELU": Case(
        lambda: Net(_convnext, depthwise=conv(8, 8, groups=8), widen=nn.Linear(8, 32), narrow=nn.Linear(32, 8)),
        [
            ("matmul", {"epilogue": "y + a1, gelu(y + a1)"}),
            ("matmul", {"b": [8, 32], "operands": {"a1": "element"}, "layout": "nt"}),
        ],
    ),
    "a layer norm": Case(
        lambda: Net(_normed_over_channels, first=conv(), norm=nn.LayerNorm(16, 1e-3), second=conv(16, 8)),
        [("layer_norm", {"eps": 1e-3}), ("layer_norm_backward", {"eps": 1e-3, "dx_sum": True})],
    ),
    "an RMS norm": Case(
        lambda: Net(_normed_over_channels, first=conv(bias=False), norm=nn.RMSNorm(16), second=conv(16, 8)),
        [("layer_norm", {"rms": True}), ("layer_norm_backward", {"rms": True, "dx_sum": None})],
    ),
    "linear layers round ReLU": Case(
        lambda: nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)),
        [("matmul", {"activation": "relu"}), ("matmul", {"epilogue": "where(a1, y, 0)", "layout": "nn"})],
        (3, 5, 16),
    ),
    "max pooling after a norm": Case(
        lambda: nn.Sequential(normed(), nn.SiLU(), nn.MaxPool2d(3, 2, 1), conv(8, 8)), [("batch_norm_backward", {})]
    ),
    "a frozen part": Case(
        lambda: _frozen(nn.Sequential(normed(), nn.ReLU(), normed())), [("batch_norm_backward", RELU)]
    ),
    "frozen norms": Case(
        lambda: _with_frozen_norms(learns=False),
        [("conv_transpose", {"epilogue": "where(a2, a1 + y, 0) * a3, where(a2, a1 + y, 0)"})],
    ),
    "frozen statistics": Case(
        lambda: _with_frozen_norms(learns=True), [("conv", {"epilogue": "relu((y - a1) * a2 * a3 + a4 + a5), y"})]
    ),
    "a scale that only the backward pass applies": Case(
        lambda: Net(
            lambda net, x: _ScaledGradient.apply(net.conv(x), net.scale),
            conv=conv(8, 8),
            scale=nn.Buffer(torch.randn(8, 1, 1)),
        ),
        [("conv", {"bias": True})],
    ),
    "one norm twice": Case(
        lambda: Net(lambda net, x: net.part(net.part(x).relu()), part=normed()), [("batch_norm_backward", RELU)]
    ),
    "a residual that depends on the running statistics": Case(
        lambda: Net(_reads_its_statistics, conv=conv(8, 8), norm=nn.BatchNorm2d(8)), [("batch_norm_backward", {})]
    ),
    "an infinite gradient that ReLU drops": Case(
        lambda: Net(lambda net, x: net.part(x).relu().sqrt(), part=normed()), [("batch_norm_backward", {})]
    ),
    "a checkpoint": Case(
        lambda: Net(lambda net, x: checkpoint(net.part, x, use_reentrant=False).sin(), part=diffusion_block()),
        [("group_norm", {"activation": "silu"}), ("group_norm_backward", {})],
    ),
    "a second output that reads the first twice": Case(
        lambda: Net(
            lambda net, x: (y := net.first(x)).sin() + net.second(y * net.scale + y),
            first=conv(8, 8, bias=False),
            second=conv(8, 8),
            scale=nn.Buffer(torch.randn(8, 1, 1)),
        ),
        [("conv", {"epilogue": "y * a1 + y, y"})],
    ),
    "PReLU": Case(
        lambda: nn.Sequential(normed(), nn.PReLU(8), conv(), nn.PReLU(16), conv(16, 8)),
        [("batch_norm", {}), ("conv", {"epilogue": "leaky_relu(y + a1, a2), y + a1"})],
    ),
}

# What their graphs are when the products make the sums, as large ones do.
_GIVEN = [("batch_norm", {"given_stats": True}), ("batch_norm_backward", {"given_sums": True, "gradient": None})]
WITH_SUMS = {
    "bottlenecks": Case(
        lambda: nn.Sequential(bottleneck(), bottleneck(32), conv(32, 8, 1)),
        [
            ("conv", {"stats": True, "w": [32, 8, 1, 1]}),
            ("conv_transpose", {"epilogue": "where(a2, a1 + y, 0)", "sums": "y * ((a3 - a4) * a5), y"}),
            ("conv_transpose", {"epilogue": "where((a1 - a2) * (a3 * a4) + a5, y, 0)"}),
            *_GIVEN,
        ],
    ),
    "a bias, an epsilon and no weights": Case(
        lambda: nn.Sequential(conv(), nn.BatchNorm2d(16, 0.1, affine=False), nn.SiLU(), conv(16, 8, stride=2)),
        [("conv", {"stats": True, "eps": 0.1, "epilogue": "y + bias"}), *_GIVEN],
    ),
    "a norm with no activation, in 1-D": Case(
        lambda: nn.Sequential(nn.ConvTranspose1d(8, 8, 4, 2), nn.BatchNorm1d(8), nn.ConvTranspose1d(8, 8, 1)),
        [("conv_transpose", {"stats": True}), ("conv", {"epilogue": None, "sums": "y * ((a1 - a2) * a3), y"}), *_GIVEN],
        (3, 8, 11),
    ),
    "a vocoder": CASES["a vocoder"]._replace(
        layers=[("conv_transpose", {"epilogue": "y * where(a1, 1, 0.1)", "sums": "y"})]
    ),
    "linear layers round GELU": CASES["linear layers round GELU"]._replace(layers=[("matmul", {"sums": "y"})]),
    "linear layers round ReLU": CASES["linear layers round ReLU"]._replace(layers=[("matmul", {"sums": "y"})]),
    "a pooled branch, whose data gradient is smaller than the norm's": Case(
        lambda: Net(_pooled_branch, first=normed(), pooled=conv(8, 8, 1)),
        [_GIVEN[0], ("batch_norm_backward", {"given_sums": None})],
    ),
    **{
        name: CASES[name]._replace(layers=_GIVEN[:1])
        for name in ("a frozen part", "one norm twice", "a residual that depends on the running statistics")
    },
}
