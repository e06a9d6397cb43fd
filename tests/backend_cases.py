"""Small models, one for each thing that the backend rewrites or must leave alone, and what it should make of them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Attending(nn.Module):
    """A block with a layer of every kind, which another process can import."""

    def __init__(self, width=16):
        super().__init__()
        self.first, self.norm = conv(8, width), nn.BatchNorm2d(width)
        self.group_norm, self.second, self.activation = nn.GroupNorm(2, width), conv(width, 8), F.relu

    def forward(self, x):
        y = F.silu(self.group_norm(self.activation(self.norm(self.first(x)))))
        rows = y.transpose(1, 3).contiguous()
        y = y + F.scaled_dot_product_attention(rows, rows, rows).transpose(1, 3)
        return self.second(F.interpolate(y, scale_factor=2))


def randomized(model, seed=0):
    """In evaluation, with norms that do something."""
    random = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            values = torch.randn(tensor.shape, generator=random)
            tensor.copy_(values.square() + 0.2 if name.endswith("running_var") else values)
    return model.eval()


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    shapes: list
    layers: list  # of each graph: its op, and arguments that it must have


def conv(inputs=8, outputs=16, size=3, **settings):
    return nn.Conv2d(inputs, outputs, size, **{"padding": size // 2} | settings)


def _bottleneck(net, x):
    y = net.second(F.relu(net.norm(net.first(x)), inplace=True))
    y += net.shortcut_norm(net.shortcut(x))
    return y.relu_()


def _modulated_layer_norm(net, x, scale):
    return net.norm(net.first(x).permute(0, 2, 3, 1)) * (1 + scale) + scale.cos()


def _convnext(net, x):
    y = net.narrow(F.gelu(net.widen(net.norm(net.depthwise(x).permute(0, 2, 3, 1)))))
    return net.after(y.permute(0, 3, 1, 2) * net.gamma.reshape(1, -1, 1, 1) + x)


def _diffusion(net, x, time):
    y = net.first(F.silu(net.norm(x))) + net.time(time)[:, :, None, None]
    y = net.last_norm(y)
    return (x + net.second(y * torch.sigmoid(y))) / 1.0


def _snake(net, x):
    y = net.conv(x).reshape(*x.shape[:2], -1)
    return (y + (net.alpha + 1e-9).reciprocal() * torch.sin(net.alpha * y).pow(2)).reshape(x.shape) + x


def _changes_its_input(net, x):
    y = net.conv(x)
    x.mul_(2)
    return (y + x).relu()


def _squeeze_and_excite(net, x):
    y = net.conv(x)
    return y * F.hardsigmoid(net.gate(x.mean((2, 3), keepdim=True)))


def _dense(net, x):
    features = [net.stem(x)]
    for layer in net.layers:
        features.append(layer(torch.cat(features, 1)))
    return torch.cat(features, 1), features[1]


def _dense_layer(channels):
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), conv(channels, 16, 1, bias=False), nn.ReLU(), conv(16, 8))


def _growing(net, x):
    first = net.first(x)
    joined = torch.cat([F.leaky_relu(net.second(first)), first], 1)
    joined = torch.cat([net.third(joined), joined], 1)
    return first + 0.2 * net.last(joined)


def _split(net, x):
    parts = list(net.first(x).relu().chunk(2, 1))
    parts.append(parts[-1] + net.second(parts[-1]))
    parts.append(F.max_pool2d(parts[-1], 3, 1, 1))
    return net.last(torch.cat(parts, 1))


def _skipping(net, x):
    skip = net.first(x)
    return net.last_norm(torch.cat([net.second(net.norm(skip)), skip, x], 1))


def _excited(net, x):
    y = net.first(x).relu()
    return net.last(y * net.gate(y.mean((2, 3), keepdim=True)).sigmoid())


def _parallel_blocks(net, x):
    y = net.up(x)
    return sum(y + layer(F.leaky_relu(y, slope)) for layer, slope in zip(net.layers, (0.1, 0.1, 0.2)))


def _preactivated(net, x):
    y = net.first(x)
    shortcut = net.shortcut(y)
    return shortcut + net.second(net.before(y))


def preactivated(before, first=None, second=None):
    parts = {"first": first or conv(), "shortcut": conv(16, 8, 1), "second": second or conv(16, 8)}
    return Net(_preactivated, before=before, **parts)


def _snake_layer():
    return Net(
        lambda net, y: y + torch.sin(net.alpha * y) ** 2 / net.alpha, alpha=nn.Parameter(torch.rand(16, 1, 1) + 1)
    )


def _sliced(channels):
    return [63 * channels, 1, 7 * channels, channels]


IMAGE, FUSED = (2, 8, 9, 7), {"bias": True, "activation": "relu"}
CASES = {
    "bottleneck": Case(
        lambda: Net(
            _bottleneck,
            first=conv(bias=False),
            norm=nn.BatchNorm2d(16),
            second=conv(16, 24, 1),
            shortcut=conv(8, 24, 1, bias=False),
            shortcut_norm=nn.BatchNorm2d(24, affine=False),
        ),
        [IMAGE],
        [("conv", FUSED), ("conv", FUSED | {"residual": True}), ("conv", {"bias": True})],
    ),
    "activations": Case(
        lambda: nn.Sequential(
            *(
                layer
                for activation in (nn.Hardswish(), nn.ReLU6(True), nn.GELU("tanh"), nn.ELU(), nn.Mish(), nn.Tanh())
                for layer in (conv(8, 8, 1), activation)
            )
        ),
        [IMAGE],
        [("conv", {"activation": name}) for name in ("hardswish", "relu6", "gelu_tanh", "elu", "mish", "tanh")],
    ),
    "other activations": Case(
        lambda: nn.Sequential(conv(), nn.Hardtanh(), conv(16, 8), nn.ELU(0.5), conv(), nn.LeakyReLU(2.0), nn.SiLU()),
        [IMAGE],
        [
            ("conv", {"epilogue": "minimum(maximum(y + a1, -1), 1)"}),
            ("conv", {"epilogue": None, "activation": None}),
            ("conv", {"epilogue": "silu(leaky_relu(y + a1, 2))"}),
        ],
    ),
    "Snake": Case(
        lambda: Net(_snake, conv=nn.Conv1d(8, 8, 7, padding=3), alpha=nn.Parameter(torch.rand(1, 8, 1) + 0.5)),
        [(2, 8, 21)],
        [("conv", {"epilogue": "y + a1 + a3 * sin(a2 * (y + a1)) ** 2 + a4"})],
    ),
    "other spellings": Case(
        lambda: Net(
            lambda net, x: torch.add(1 - (-net.conv(x)).exp().rsqrt(), x, alpha=2).clamp(0.5, 3).reciprocal() ** net.p,
            conv=conv(8, 8, bias=False),
            p=nn.Parameter(torch.tensor(1.5)),
        ),
        [IMAGE],
        [("conv", {"operands": {"a1": "element", "a2": "scalar"}})],
    ),
    "a norm with a scale and a shift for each sample": Case(
        lambda: Net(lambda net, x, scale, shift: F.silu(net.norm(x) * (1 + scale) + shift), norm=nn.GroupNorm(2, 8)),
        [IMAGE, (2, 8, 1, 1), (2, 8, 1, 1)],
        [("group_norm", {"epilogue": "silu(y * a1 + a2)", "operands": {"a1": "sample", "a2": "sample"}})],
    ),
    "a gated linear layer": Case(
        lambda: Net(lambda net, x: F.silu(net.gate(x)) * net.up(x), gate=nn.Linear(8, 16), up=nn.Linear(8, 16)),
        [(2, 5, 8)],
        [("matmul", {"epilogue": "silu(y + a1) * a2"})],
    ),
    "what the next kernel does anyway stays": Case(
        lambda: Net(lambda net, x: (net.conv(x).relu().sin() * 2).mean(1), conv=conv()), [IMAGE], [("conv", FUSED)]
    ),
    "an operand that depends on the result stays": Case(
        lambda: Net(lambda net, x: (y := net.conv(x)).sin() * y.flip(1), conv=conv()),
        [IMAGE],
        [("conv", {"epilogue": None})],
    ),
    "more than an epilogue holds": Case(
        lambda: Net(lambda net, x: functools.reduce(lambda y, _: y + y.sin(), range(7), net.conv(x)), conv=conv()),
        [IMAGE],
        [("conv", {"epilogue": None})],
    ),
    "residual after the activation": Case(
        lambda: Net(lambda net, x: x + F.silu(net.norm(net.conv(x))), conv=conv(8, 8), norm=nn.BatchNorm2d(8)),
        [IMAGE],
        [("conv", {"activation": "silu", "residual_last": True})],
    ),
    "a norm after the activation": Case(
        lambda: nn.Sequential(conv(), nn.ReLU(), nn.BatchNorm2d(16)),
        [IMAGE],
        [("conv", {"epilogue": "(relu(y + a1) - a2) * a3 + a4"})],
    ),
    "a scale after the residual": Case(
        lambda: Net(lambda net, x: (net.conv(x) * 0.2 - 1 + x) * 0.5, conv=conv(8, 8, bias=False)),
        [IMAGE],
        [("conv", {"activation": None, "residual": None})],
    ),
    "numbers alone": Case(
        lambda: Net(
            lambda net, x: (net.first(x) * 0.2 + x, net.second(x) + 3, net.third(x) / 4),
            first=conv(8, 8),
            second=conv(bias=False),
            third=conv(bias=False),
        ),
        [IMAGE],
        [("conv", {"bias": True, "residual": True}), ("conv", {"bias": True}), ("conv", {"bias": None})],
    ),
    "causal padding in 1-D": Case(
        lambda: Net(lambda net, x: F.leaky_relu(net.conv(F.pad(x, (4, 0))), 0.1), conv=nn.Conv1d(8, 16, 3, dilation=2)),
        [(2, 8, 21)],
        [("conv", {"padding": [[4, 0]], "negative_slope": 0.1})],
    ),
    "other padding stays": Case(
        lambda: nn.Sequential(nn.ConstantPad2d(1, 2.0), conv(padding=0), conv(16, 8, padding_mode="reflect")),
        [IMAGE],
        [("conv", {"padding": None})] * 2,
    ),
    "grouped and transposed": Case(
        lambda: nn.Sequential(nn.ConvTranspose2d(8, 12, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(12), nn.ReLU()),
        [IMAGE],
        [("conv_transpose", FUSED)],
    ),
    "instance norm in 3-D": Case(
        lambda: nn.Sequential(
            nn.Conv3d(4, 8, 3, padding=1), nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(inplace=True)
        ),
        [(2, 4, 3, 5, 4)],
        [("conv", {}), ("group_norm", {"groups": 8, "activation": "leaky_relu", "layout": "nhwc"})],
    ),
    "diffusion block": Case(
        lambda: Net(
            _diffusion,
            norm=nn.GroupNorm(2, 8, 1e-6),
            first=conv(),
            time=nn.Linear(5, 16),
            last_norm=nn.GroupNorm(4, 16, affine=False),
            second=conv(16, 8),
        ),
        [IMAGE, (2, 5)],
        [
            ("conv", {"sample_bias": True}),
            ("conv", {"residual": True}),
            ("group_norm", {"activation": "silu", "eps": 1e-6}),
            ("group_norm", {"activation": "silu", "affine": False}),
        ],
    ),
    "upsampling": Case(
        lambda: nn.Sequential(nn.Upsample(scale_factor=2), conv(), nn.BatchNorm2d(16), nn.ReLU()),
        [IMAGE],
        [("conv_transpose", FUSED | {"w": [8, 16, 4, 4], "stride": [2, 2]})],
    ),
    "upsampling of some axes": Case(
        lambda: nn.Sequential(nn.Upsample(scale_factor=(1, 2, 4)), nn.Conv3d(4, 8, (3, 2, 3), padding=(1, 0, 2))),
        [(2, 4, 3, 5, 4)],
        [("conv_transpose", {"w": [4, 8, 3, 3, 6]})],
    ),
    "other upsampling stays": Case(
        lambda: nn.Sequential(
            nn.Upsample(scale_factor=1.5), conv(), nn.Upsample(scale_factor=2), conv(16, 8, stride=2)
        ),
        [IMAGE],
        [("conv", {})] * 2,
    ),
    "ConvNeXt block": Case(
        lambda: Net(
            _convnext,
            depthwise=conv(8, 8, 7, groups=8),
            norm=nn.LayerNorm(8),
            widen=nn.Linear(8, 32),
            narrow=nn.Linear(32, 8),
            gamma=nn.Parameter(torch.ones(8)),
            after=conv(),
        ),
        [IMAGE],
        [
            ("conv", {}),
            ("conv", {}),
            ("matmul", {"activation": "gelu"}),
            ("matmul", {"residual": True}),
            ("layer_norm", {}),
        ],
    ),
    "a layer norm with a scale and a shift for each sample": Case(
        lambda: Net(_modulated_layer_norm, first=conv(), norm=nn.LayerNorm(16, elementwise_affine=False)),
        [IMAGE, (2, 1, 1, 16)],
        [("conv", {}), ("layer_norm", {"affine": False, "operands": {"a1": "sample", "a2": "sample"}})],
    ),
    "an RMS norm over channels, and SiLU": Case(
        lambda: Net(
            lambda net, x: net.second(F.silu(net.norm(net.first(x).movedim(1, -1)).movedim(-1, 1))),
            first=conv(),
            norm=nn.RMSNorm(16),
            second=conv(16, 8),
        ),
        [IMAGE],
        [("conv", {}), ("conv", {}), ("layer_norm", {"rms": True, "activation": "silu"})],
    ),
    "layer norms that Inductor can fuse stay": Case(
        lambda: Net(lambda net, x: (net.norm(x + x.sin()), net.norm(x).sum(1)), norm=nn.LayerNorm(8)), [(2, 5, 8)], []
    ),
    "rows that Inductor has padded": Case(
        lambda: Net(lambda net, x: F.gelu(net.linear(F.pad(x, (0, 0, 0, 3)))[:-3]), linear=nn.Linear(8, 16)),
        [(13, 8)],
        [("matmul", {"a": [13, 8], "activation": "gelu"})],
    ),
    "rows that the model pads and shifts": Case(
        lambda: Net(
            lambda net, x: [
                net.linear(F.pad(x, (0, 0, *rows)))[kept].relu()
                for rows, kept in (((0, 3), slice(3, None)), ((3, 0), slice(13)), ((0, 13), slice(None, None, 2)))
            ],
            linear=nn.Linear(8, 16),
        ),
        [(13, 8)],
        [],
    ),
    "two readers": Case(
        lambda: Net(lambda net, x: (y := net.conv(x), y.relu()), conv=conv()), [IMAGE], [("conv", {"activation": None})]
    ),
    "an input that changes on the way": Case(
        lambda: Net(_changes_its_input, conv=conv(8, 8)), [IMAGE], [("conv", FUSED | {"residual": True})]
    ),
    "a gate is not folded into the filter": Case(
        lambda: Net(_squeeze_and_excite, conv=conv(), gate=conv(8, 16, 1)),
        [(1, 8, 9, 7)],
        [("conv", {"epilogue": "(y + a1) * a2"}), ("conv", {"activation": "hardsigmoid"})],
    ),
    "views of the result": Case(
        lambda: Net(
            lambda net, x: [(y := net.conv(x).relu()).view(2, -1), y.as_strided((5, 3), (7, 2)) + 1], conv=conv()
        ),
        [IMAGE],
        [("conv", FUSED)],
    ),
    "slices of the result": Case(
        lambda: Net(lambda net, x: [net.conv(x)[:, 1:2], *net.other(x).sin().chunk(2, 1)], conv=conv(), other=conv()),
        [(1, 8, 9, 7)],
        [("conv", {})] * 2,
    ),
    "a dense block": Case(
        lambda: Net(_dense, stem=conv(), layers=nn.ModuleList(map(_dense_layer, (16, 24, 32)))),
        [IMAGE],
        [
            ("conv", {"y_strides": _sliced(40)}),
            ("conv", {"prologue": "relu(x * p2 + p1)", "x_strides": _sliced(40)}),
            ("conv", {"y_strides": None}),  # which is returned too
            *[
                ("conv", {"prologue": "relu(x * p2 + p1)", "x_strides": _sliced(40)}),
                ("conv", {"y_strides": _sliced(40)}),
            ]
            * 2,
        ],
    ),
    "concatenations that grow at the front": Case(
        lambda: Net(_growing, first=conv(), second=conv(16, 8), third=conv(24, 8), last=conv(32, 16)),
        [IMAGE],
        [
            ("conv", {"y_strides": _sliced(32)}),
            *[("conv", {"x_strides": _sliced(32), "y_strides": _sliced(32)})] * 2,
            ("conv", {"x_strides": None, "other_strides": {"residual": _sliced(32)}}),
        ],
    ),
    "a split that is joined again": Case(
        lambda: Net(_split, first=conv(), second=conv(8, 8), last=conv(32, 8, 1)),
        [IMAGE],
        [
            ("conv", {"y_strides": _sliced(32)}),
            ("conv", {"x_strides": _sliced(32), "y_strides": _sliced(32), "residual": True}),
            ("conv", {"x_strides": None}),
        ],
    ),
    "a part that a norm reads is copied": Case(
        lambda: Net(
            _skipping, first=conv(), norm=nn.GroupNorm(2, 16), second=conv(16, 8), last_norm=nn.GroupNorm(4, 32)
        ),
        [IMAGE],
        [("conv", {"y_strides": None}), ("conv", {"y_strides": _sliced(32)}), *[("group_norm", {})] * 2],
    ),
    "a concatenation that Inductor would not store stays": Case(
        lambda: Net(lambda net, x: net.last(torch.cat([net.first(x), x], 1).sin()), first=conv(), last=conv(24, 8)),
        [IMAGE],
        [("conv", {"y_strides": None})] * 2,
    ),
    "parts that are not aligned stay": Case(
        lambda: Net(lambda net, x: net.last(torch.cat([net.first(x), x], 1)), first=conv(8, 6), last=conv(14, 8)),
        [IMAGE],
        [("conv", {"y_strides": None})] * 2,
    ),
    "a gate is the next layer's prologue": Case(
        lambda: Net(_excited, first=conv(), gate=conv(16, 16, 1), last=conv(16, 8, 1)),
        [IMAGE],
        [("conv", FUSED), ("conv", {"activation": "sigmoid"}), ("conv", {"prologue": "x * p1"})],
    ),
    "weight norm": Case(
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3)), nn.Sigmoid()),
        [(2, 8, 21)],
        [("conv", {"activation": "sigmoid"})],
    ),
    "PReLU": Case(
        lambda: nn.Sequential(conv(), nn.PReLU(16), conv(16, 8), nn.GroupNorm(2, 8), nn.PReLU()),
        [IMAGE],
        [
            ("conv", {"epilogue": "leaky_relu(y + a1, a2)"}),
            ("conv", {"bias": True}),
            ("group_norm", {"epilogue": "leaky_relu(y, a1)", "operands": {"a1": "scalar"}}),
        ],
    ),
    "parallel blocks share a second output": Case(
        lambda: Net(
            _parallel_blocks,
            up=nn.ConvTranspose1d(16, 8, 4, 2, 1),
            layers=nn.ModuleList(nn.Conv1d(8, 8, taps, padding=taps // 2) for taps in (3, 5, 7)),
        ),
        [(2, 16, 21)],
        [("conv_transpose", {"epilogue": "leaky_relu(y + a1, 0.1), y + a1"}), *[("conv", {})] * 3],
    ),
    "Snake is a second output": Case(
        lambda: preactivated(_snake_layer()),
        [IMAGE],
        [("conv", {"epilogue": "y + a1 + sin(a2 * (y + a1)) ** 2 / a2, y + a1"}), ("conv", {}), ("conv", {})],
    ),
    "a norm is a second output of a layer that reads a slice": Case(
        lambda: nn.Sequential(
            Net(lambda net, x: net.conv(x)[:, 8:], conv=conv()),
            preactivated(
                nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.ZeroPad2d(1)),
                first=nn.Sequential(conv(), nn.BatchNorm2d(16)),
                second=conv(16, 8, padding=0),
            ),
        ),
        [IMAGE],
        [
            ("conv", {}),
            ("conv", {"epilogue": "relu((y + a1 - a2) * a3 + a4), y + a1", "x_strides": _sliced(16)}),
            *[("conv", {"epilogue": None})] * 2,
        ],
    ),
    "a prologue needs no second output": Case(
        lambda: preactivated(nn.SiLU(), second=conv(16, 8, 1)),
        [IMAGE],
        [("conv", {"epilogue": None}), ("conv", {}), ("conv", {"prologue": "silu(x)"})],
    ),
    "an activation that Inductor's padding applies stays": Case(
        lambda: preactivated(nn.ELU(), second=conv(16, 8, padding_mode="reflect")),
        [IMAGE],
        [("conv", {"epilogue": None})] * 3,
    ),
}


def example_inputs(case, device="cpu", dtype=torch.float32):
    random = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=random).to(device, dtype) for shape in case.shapes]


def flat(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def assert_like_eager(compiled, model, *inputs, **tolerances):
    ours, theirs = ([tensor.clone() for tensor in inputs] for _ in range(2))
    tolerances = {"atol": 1e-4, "rtol": 1e-4, "equal_nan": True} | tolerances
    for found, wanted in zip(flat(compiled(*ours)) + ours, flat(model(*theirs)) + theirs, strict=True):
        torch.testing.assert_close(found, wanted, check_stride=True, **tolerances)


def assert_has_layers(graphs, wanted):
    found = [(graph.op, graph.arguments) for graph in graphs]
    assert [op for op, _ in found] == [op for op, _ in wanted], graphs
    for (_, arguments), (_, some) in zip(found, wanted):
        assert {name: arguments.get(name) for name in some} == some, graphs
