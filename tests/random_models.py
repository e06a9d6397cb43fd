"""Seeded random models, each with the way in which it is run. `model_checks.py` compares one with float64."""

import contextlib
import copy
from random import Random
from typing import NamedTuple

import torch
import torch.utils.checkpoint
from backend_cases import Net
from torch import nn
from torch.nn import functional as F

FIRST_TO_CONCATENATE = 500  # every other seed from here on. Tests name earlier ones for the faults that they found
FIRST_TO_BRANCH = 600  # the seeds between those
_MOST_ELEMENTS = 400_000
_CHANNELS = (1, 2, 3, 4, 6, 8, 8, 12, 16, 16, 24, 32, 64)
_SIZES = {1: (16, 31, 61, 64, 200), 2: (7, 8, 12, 15, 22), 3: (4, 5, 6, 8)}

ACTIVATIONS = [
    *[lambda: nn.ReLU(), lambda: nn.ReLU(inplace=True), nn.SiLU] * 2,
    *(nn.ReLU6, nn.GELU, nn.ELU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Hardswish, nn.Hardsigmoid, nn.Softplus, nn.PReLU),
    *(lambda: nn.GELU("tanh"), lambda: nn.LeakyReLU(0.2, inplace=True), lambda: nn.Hardtanh(-1, 2), nn.SELU),
    lambda: Net(lambda net, x: x * x.sigmoid()),
    lambda: Net(lambda net, x: F.hardsigmoid(x) * x),
    lambda: Net(lambda net, x: x + x.sin() ** 2),
    lambda: Net(lambda net, x: 0.5 * x * (1 + (x / 2**0.5).erf()).clamp(max=1.9)),
    lambda: Net(lambda net, x: (1 - x.cos()) / (x.abs() + 1).sqrt() - (-x.square()).exp()),
]


class Drawing:
    """Draws the next step of a model. A step takes the last result, and the list of all results so far."""

    def __init__(self, random, rank, results):
        self.random, self.rank, self.results, self.layers = random, rank, results, []

    @property
    def channels(self):
        return self.results[0][-1].shape[1]

    def named(self, kind, *arguments, **settings):
        return getattr(nn, f"{kind}{self.rank}d")(*arguments, **settings)

    def per_axis(self, *values):
        first = self.random.choice(values)
        return [first if self.random.random() < 0.8 else self.random.choice(values) for _ in range(self.rank)]

    def vector(self, shape=None):
        return nn.Parameter(torch.randn(shape or (self.channels, *[1] * self.rank)) / 2 + 1)

    def convolution(self):
        random, channels = self.random, self.channels
        groups = random.choice([1, 1, 1, channels, *(n for n in (2, 3, 4) if channels % n == 0)])
        filters = random.choice([channels, channels, groups * max(1, random.choice(_CHANNELS) // groups)])
        taps = self.per_axis(1, 1, 2, 3, 3, 3, *[4, 5, 7][: 4 - self.rank])
        settings = {"groups": groups, "bias": random.random() < 0.6, "dilation": self.per_axis(1, 1, 1, 1, 2)}
        settings |= {"stride": self.per_axis(1, 1, 1, 2), "padding": [random.choice([n // 2, n // 2, 0]) for n in taps]}
        if random.random() < 0.2:
            extra = [random.randrange(step) for step in settings["stride"]]
            layer = self.named("ConvTranspose", channels, filters, taps, output_padding=extra, **settings)
        else:
            settings |= {"stride": 1, "padding": "same"} if random.random() < 0.4 else {}
            mode = random.choice(["zeros"] * 7 + ["reflect", "replicate", "circular"])
            layer = self.named("Conv", channels, filters, taps, padding_mode=mode, **settings)
        nn.init.normal_(layer.weight, std=(layer.weight.numel() / filters) ** -0.5)
        self.layers.append(nn.utils.parametrizations.weight_norm(layer) if random.random() < 0.08 else layer)
        return _of_the_last(layer)

    def shared_layer(self):
        return _of_the_last(self.random.choice(self.layers))

    def linear(self):
        layer = nn.Linear(self.channels, self.random.choice([self.channels, *_CHANNELS]), self.random.random() < 0.7)
        return _channels_last(nn.Sequential(layer, *[self.random.choice(ACTIVATIONS[:3])()] * self.random.randrange(2)))

    def attention(self):
        def attend(net, x, results):
            q, k, v = net.project(x.flatten(2).mT).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            y = F.scaled_dot_product_attention(q, k, v, is_causal=net.causal)
            return y.mT.flatten(1, 2).unflatten(2, x.shape[2:])

        if self.results[-1][-1][0, 0].numel() > 600:
            raise ValueError("too many tokens")
        return Net(attend, project=nn.Linear(self.channels, 48), causal=self.random.random() < 0.3)

    def norm(self, kinds=("batch", "batch", "batch", "frozen", "group", "group", "instance", "layer", "rms")):
        random, channels, affine = self.random, self.channels, self.random.random() < 0.75
        kind = random.choice(kinds)
        if kind in ("layer", "rms"):
            norm = (nn.LayerNorm if kind == "layer" else nn.RMSNorm)(channels, 1e-2, elementwise_affine=affine)
            return _channels_last(_randomized(norm))
        if kind == "frozen":
            parts = {name: nn.Buffer(self.vector().data.square() + 0.2) for name in ("weight", "mean", "variance")}
            return Net(lambda net, x, _: (x - net.mean) / (net.variance + 1e-5).sqrt() * net.weight, **parts)
        if kind == "group":
            groups = random.choice([n for n in (1, 2, 3, 4, 8, channels) if channels % n == 0])
            return _of_the_last(_randomized(nn.GroupNorm(groups, channels, 1e-3, affine)))
        tracks = kind == "batch" or random.random() < 0.15
        norm = self.named(f"{kind.title()}Norm", channels, 1e-3, affine=affine, track_running_stats=tracks)
        return _of_the_last(_randomized(norm))

    def activation(self):
        return _of_the_last(self.random.choice(ACTIVATIONS)())

    def arithmetic(self):
        shape = self.random.choice([None, None, (1,), (1, self.channels, *[1] * self.rank)])
        other = self.random.choice([0.2, 2, -0.5, 1, self.vector(shape), self.vector(shape)])
        ways = [
            lambda net, x, _: x * net.other,
            lambda net, x, _: net.other * x + net.other,
            lambda net, x, _: x - net.other,
            lambda net, x, _: net.other - x,
            lambda net, x, _: x / (abs(net.other) + 0.5),
            lambda net, x, _: torch.add(x, net.other, alpha=2),
            lambda net, x, _: x.clone().mul_(net.other).add_(1),
            lambda net, x, _: x + (net.other * x).sin().square() / (abs(net.other) + 0.5),
        ]
        return Net(self.random.choice(ways), other=other)

    def padding(self):
        mode = self.random.choice(["constant"] * 4 + ["reflect", "replicate", "circular"])
        sizes = [self.random.choice([0, 1, 1, 2, -(mode == "constant")]) for _ in range(2 * self.rank)]
        value = self.random.choice([None, None, 0.5]) if mode == "constant" else None
        return Net(lambda net, x, _: F.pad(x, sizes, mode, value))

    def resizing(self):
        smooth = ["linear", "bilinear", "trilinear"][self.rank - 1]
        steps = [
            *[nn.Upsample(scale_factor=tuple(map(float, self.per_axis(2, 2, 2, 1, 4))))] * 3,
            Net(lambda net, x: F.interpolate(x, [2 * size for size in x.shape[2:]], mode="nearest-exact")),
            nn.Upsample(scale_factor=2, mode=smooth),
            self.named("MaxPool", *[(2,), (3, 1, 1), (3, 2, 1)][self.channels % 3]),
            *[[nn.AvgPool1d(2, 1)], [nn.AvgPool2d(2, 1), nn.PixelShuffle(2)], []][self.rank - 1],
        ]
        return _of_the_last(self.random.choice(steps))

    def join(self):
        alike = [n for n in range(len(self.results[0])) if all(r[n].shape[2:] == r[-1].shape[2:] for r in self.results)]
        n, axes = self.random.choice(alike[:-1] or alike), tuple(range(2, self.rank + 2))
        ways = [
            *[lambda net, x, results: x + results[n]] * 3,
            lambda net, x, results: results[n] + x * 0.2,
            lambda net, x, results: x.clone().add_(results[n]),
            lambda net, x, results: x - results[n][:1],
            lambda net, x, results: torch.maximum(x, results[n]) * x.sigmoid(),
            lambda net, x, results: x * results[n].mean(axes, keepdim=True).sigmoid(),
            lambda net, x, results: x + results[n].mean(axes, keepdim=True),
            lambda net, x, results: torch.cat([results[n], x], 1),
        ]
        return Net(self.random.choice(ways))

    def concatenations(self):
        """A block whose layers read and add to one list of tensors, as dense blocks and detectors' do."""
        random, layers, plans = self.random, nn.ModuleList(), []
        widths, splits = [random.choice([16, 32])], random.random() < 0.4
        first = nn.Sequential(self.named("Conv", self.channels, widths[0], 1), random.choice(ACTIVATIONS)())
        widths = [widths[0] // 2] * 2 if splits else widths
        for _ in range(random.randrange(2, 5)):
            every = list(range(len(widths)))
            read = random.choice([every, every, every[::-1], every[-1:], every[-2:], random.choices(every, k=2)])
            channels, width, taps = (
                sum(widths[n] for n in read),
                random.choice([8] * 5 + [16, 6]),
                random.choice([1, 3]),
            )
            before = [_randomized(self.named("BatchNorm", channels)), random.choice(ACTIVATIONS)()]
            before = random.choice([[], [], before, before[:1], [nn.GroupNorm(2, channels)]])
            layer = [*before, self.named("Conv", channels, width, taps, padding="same"), random.choice(ACTIVATIONS)()]
            if pools := random.random() < 0.15:
                layer, width = [self.named("MaxPool", 3, 1, 1)], channels
            added = random.choice([None, *(n for n in every if widths[n] == width)])
            layers.append(nn.Sequential(*layer))
            plans.append((read, added, not pools and random.random() < 0.2))
            widths.append(width)
        kept = random.choice([slice(None), slice(None), slice(1, None), slice(-1, None)])

        def run(net, x, _):
            parts = list(net.first(x).chunk(1 + splits, 1))
            for layer, (read, added, is_gated) in zip(net.layers, plans):
                x = torch.cat([parts[n] for n in read], 1)
                y = layer(x * x.mean(tuple(range(2, x.ndim)), keepdim=True).sigmoid() if is_gated else x)
                parts.append(y if added is None else y + parts[added])
            return torch.cat(parts[kept], 1)

        return Net(run, first=first, layers=layers)

    def branches(self):
        """A web of layers, norms and joins, in which a result has any number of readers, and some layers are pooled."""
        random, width = self.random, self.random.choice([6, 8, 8, 16])
        first = self.named("Conv", self.channels, width, 1)
        inner = Drawing(random, self.rank, [[torch.empty(1, width)]])
        steps = nn.ModuleList(inner.branch() for _ in range(random.randrange(4, 10)))
        reads = [(max(0, n - random.choice([0, 0, 1, 2])), random.randrange(n + 1)) for n in range(len(steps))]

        def run(net, x, _):
            found = [net.first(x)]
            for step, (a, b) in zip(net.steps, reads):
                found.append(step(found[a], found[b]))
            unread = [y for n, y in enumerate(found) if all(n != a for a, _ in reads)]
            return sum(unread[1:], unread[0])

        return Net(run, first=first, steps=steps)

    def branch(self):
        """A step of that web, which takes two results."""
        random, width, axes = self.random, self.channels, tuple(range(2, self.rank + 2))
        taps, groups = random.choice([(1, 1), (1, 1), (3, 1), (3, 1), (3, width)])
        parts = {
            "layer": self.named(
                "Conv", width, width, taps, padding=taps // 2, groups=groups, bias=random.random() < 0.5
            ),
            "mix": self.named("Conv", width, width, 1),
            "norm": self.norm(*[("batch",)] * (random.random() < 0.6)),
            "act": random.choice([self.activation(), _of_the_last(nn.PReLU(width)), self.arithmetic()][: 1 + taps]),
        }
        ways = [
            *[lambda net, a, b: net.act(net.norm(net.layer(a), None), None)] * 3,
            *[lambda net, a, b: a + net.layer(net.act(a * 1, None))] * 2,
            lambda net, a, b: net.act(net.norm(net.layer(a), None) + b, None),
            lambda net, a, b: b + net.layer(net.act(net.norm(a, None), None)),
            lambda net, a, b: net.layer(a) + net.mix(b),
            lambda net, a, b: net.layer(a) + net.mix(a.mean(axes, keepdim=True)),
            lambda net, a, b: b + net.mix(a.mean(axes, keepdim=True)),
            lambda net, a, b: net.mix((y := net.norm(net.layer(a), None).relu()).mean(axes, keepdim=True)) + y * b,
            lambda net, a, b: a * net.mix(b.mean(axes, keepdim=True)).sigmoid(),
            lambda net, a, b: a * net.layer(b.mean(0, keepdim=True)).tanh(),
            lambda net, a, b: a * net.layer(b).mean(1, keepdim=True).sigmoid(),
            lambda net, a, b: (a + b) / 2,
        ]
        return Net(random.choice(ways), **parts)

    def view(self):
        ways = [
            lambda net, x, _: torch.add(*x.chunk(2, 1)),
            lambda net, x, _: F.glu(x, 1),
            lambda net, x, _: x[:, 1:],
            lambda net, x, _: x[..., 1::2],
            lambda net, x, _: x.flip(-1),
            lambda net, x, _: x.transpose(2, -1),
            lambda net, x, _: x.contiguous(),
            lambda net, x, _: x.movedim(1, -1).contiguous().movedim(-1, 1),
            lambda net, x, _: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
            lambda net, x, _: x.flatten(2).tanh().view(x.shape),
            lambda net, x, _: torch.cat([x, x.flip(-1)]),
        ]
        return Net(self.random.choice(ways))

    def checkpoint(self):
        part, reentrant = self.convolution().part, self.random.random() < 0.5
        return Net(lambda net, x, _: torch.utils.checkpoint.checkpoint(net.part, x, use_reentrant=reentrant), part=part)

    def graph_break(self):
        return Net(lambda net, x, _: (torch._dynamo.graph_break(), x)[1])


_BEFORE = [*[None] * 6, "padding", "resizing", "resizing", "activation", "norm", "view"]
_LAYERS = [*["convolution"] * 12, "linear", "linear", "shared_layer", "shared_layer", "attention", "checkpoint"]
_AFTER = [*["norm", "activation", "arithmetic", "join"] * 5, "view", "view", "resizing"]


def _of_the_last(part):
    return Net(lambda net, x, _: net.part(x), part=part)


def _channels_last(part):
    return Net(lambda net, x, _: net.part(x.movedim(1, -1)).movedim(-1, 1), part=part)


def _randomized(norm):
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape).square() + 0.2 if "var" in name else torch.randn(tensor.shape))
    return norm


def _run(net, x):
    results = [x]
    for step in net.steps:
        results.append(step(results[-1], results))
    return net.ending(results)


class Drawn(NamedTuple):
    model: nn.Module  # in float32, on the CPU
    inputs: list  # of three sizes
    dtype: torch.dtype
    autocast: torch.dtype | None
    channels_last: bool
    mode: str  # "training", "fine-tuning" (with gradients, in evaluation) or "inference"
    weights: str  # "live", "changed" or "constant"
    dynamic: bool | None
    missing_data: bool  # whether the last input has a NaN

    def __str__(self):
        return ", ".join(f"{name}={value}" for name, value in list(self._asdict().items())[2:])


def _extended(step, results):
    """The results at each size with the step's added. None if it does not fit them, or spoils what gradients need."""
    try:
        results = [[*own, step(own[-1], own)] for own in results]
        sum(each.sum() for each in results[0]).backward(retain_graph=True)
    except (RuntimeError, ValueError, IndexError, TypeError):
        return None
    fits = all(0 < own[-1].numel() < _MOST_ELEMENTS and min(own[-1].shape[2:]) > 1 for own in results)
    return results if fits else None


def _steps(random, rank, inputs, block):
    def results_of(steps):
        results = [[x.clone().requires_grad_() * 1] for x in inputs]
        for step in copy.deepcopy(steps):  # which may change its input, and its buffers
            results = results and _extended(step, results)
        return results

    steps, drawing, kinds = [], Drawing(random, rank, results_of([])), []
    for _ in range(random.choice([1, 2, 2, 3])):
        kinds += [random.choice(_BEFORE), random.choice(_LAYERS), *random.choices(_AFTER, k=random.randrange(4))]
    if block:
        kinds.insert(random.randrange(len(kinds) + 1), block)
    if random.random() < 0.05:
        kinds.insert(len(kinds) // 2, "graph_break")
    for kind in filter(None, kinds):
        for _ in range(5):  # a step may not fit the tensors
            layers = list(drawing.layers)
            with contextlib.suppress(ValueError, IndexError):
                if results := results_of([*steps, step := getattr(drawing, kind)()]):
                    steps, drawing.results = [*steps, step], results
                    break
            drawing.layers = layers
    return steps


def draw(seed):
    random = Random(seed)
    torch.manual_seed(seed)
    rank = random.choice([1, 2, 2, 2, 3])
    batch, channels, sizes = random.choice([1, 2, 3, 4]), random.choice(_CHANNELS), random.choices(_SIZES[rank], k=rank)
    more_samples, more_pixels = random.choice([(1, 3), (1, 3), (0, 3), (1, 0)])
    shapes = [(batch + n * more_samples, channels, *(size + n * more_pixels for size in sizes)) for n in range(3)]
    inputs = list(map(torch.randn, shapes))
    block, first_seed = ("branches", FIRST_TO_BRANCH) if seed % 2 else ("concatenations", FIRST_TO_CONCATENATE)
    block = block if seed >= first_seed else None
    with torch.enable_grad():
        steps = _steps(random, rank, inputs, block)
    also = random.randrange(len(steps) + 1)
    endings = [lambda r: (r[-1],), lambda r: (r[-1],), lambda r: (r[-1], r[also]), lambda r: (r[-1], r[-1][:, :1])]
    model = Net(_run, steps=nn.ModuleList(steps), ending=random.choice([*endings, lambda r: (r[-1].flatten(1),)]))
    precisions = [(torch.float16, None)] * 3 + [(torch.bfloat16, None), (torch.float32, None), (torch.float32, None)]
    dtype, autocast = random.choice([*precisions, (torch.float32, torch.float16), (torch.float32, torch.bfloat16)])
    mode = random.choice(["inference"] * (3 if block == "branches" else 7) + ["training", "training", "fine-tuning"])
    weights = random.choice(["live", "changed", "constant"][: 3 if mode == "inference" else 2])
    dynamic = random.choice([None, None, None, True, False] if mode == "inference" else [None, None, False])
    missing_data = mode == "inference" and random.random() < 0.25
    return Drawn(model, inputs, dtype, autocast, random.random() < 0.5, mode, weights, dynamic, missing_data)
