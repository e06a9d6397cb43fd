"""Networks for images, sound and video that spend much of their time between their layers."""

import itertools

import torch
from torch import nn
from torch.nn import functional


class DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(width + n * growth, growth, 3, padding=1) for n in range(4))
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for layer in self.layers:
            features.append(functional.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


class Upscaler(nn.Module):
    """Four times as large, by residual dense blocks, in the manner of ESRGAN."""

    def __init__(self, width: int = 64, groups: int = 6) -> None:
        super().__init__()
        self.first, self.after = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
        self.groups = nn.ModuleList(nn.Sequential(*(DenseBlock(width, 32) for _ in range(3))) for _ in range(groups))
        layers: list[nn.Module] = []
        for _ in range(2):
            layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(width, width, 3, padding=1), nn.LeakyReLU(0.2)]
        self.head = nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x = self.first(x)
        for group in self.groups:
            y = y + 0.2 * group(y)
        return self.head(x + self.after(y))


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()
    )


class SplitBlock(nn.Module):
    """Half of the channels go through residual pairs, and every result on the way is kept."""

    def __init__(self, inputs: int, outputs: int, pairs: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _unit(inputs, outputs), _unit((2 + pairs) * half, outputs)
        self.pairs = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(pairs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """One stage, with a feature pyramid that runs down and up again, in the manner of YOLO."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), outputs: int = 144) -> None:
        super().__init__()
        self.stem, pyramid = _unit(3, widths[0], 3, 2), list(itertools.pairwise(widths[2:]))
        steps = zip(itertools.pairwise(widths), (1, 2, 2, 1))
        self.stages = nn.ModuleList(nn.Sequential(_unit(a, b, 3, 2), SplitBlock(b, b, n)) for (a, b), n in steps)
        self.narrow, self.pooled = _unit(widths[-1], widths[-1] // 2), _unit(2 * widths[-1], widths[-1])
        self.down = nn.ModuleList(SplitBlock(fine + coarse, fine) for fine, coarse in reversed(pyramid))
        self.shrink = nn.ModuleList(_unit(fine, fine, 3, 2) for fine, _ in pyramid)
        self.up = nn.ModuleList(SplitBlock(fine + coarse, coarse) for fine, coarse in pyramid)
        self.heads = nn.ModuleList(
            nn.Sequential(_unit(width, 128, 3), _unit(128, 128, 3), nn.Conv2d(128, outputs, 1)) for width in widths[2:]
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, levels = self.stem(x), []
        for stage in self.stages:
            levels.append(x := stage(x))
        pools = [self.narrow(levels.pop())]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarser = [self.pooled(torch.cat(pools, 1))]
        for block in self.down:
            coarser.append(block(torch.cat([functional.interpolate(coarser[-1], scale_factor=2.0), levels.pop()], 1)))
        finer = [coarser.pop()]
        for shrink, block in zip(self.shrink, self.up):
            finer.append(block(torch.cat([shrink(finer[-1]), coarser.pop()], 1)))
        return torch.cat([head(level).flatten(2) for head, level in zip(self.heads, finer)], 2)


class Snake(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(torch.ones(channels, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.sin(self.frequency * x) ** 2 / self.frequency


class _Skipped(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class CodecDecoder(nn.Sequential):
    """A neural audio codec's decoder, with Snake on each layer's input, in the manner of DAC."""

    def __init__(self, latents: int = 512, width: int = 1024) -> None:
        layers: list[nn.Module] = [nn.Conv1d(latents, width, 7, padding=3)]
        for stride in (8, 8, 4, 2):
            layers += [Snake(width), nn.ConvTranspose1d(width, width := width // 2, 2 * stride, stride, stride // 2)]
            for gap in (1, 3, 9):
                wide = nn.Conv1d(width, width, 7, padding=3 * gap, dilation=gap)
                layers.append(_Skipped(Snake(width), wide, Snake(width), nn.Conv1d(width, width, 1)))
        super().__init__(*layers, Snake(width), nn.Conv1d(width, 1, 7, padding=3), nn.Tanh())


class CausalConv(nn.Conv3d):
    """A frame sees only itself and those before it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=(0, 1, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(functional.pad(x, (0, 0, 0, 0, 2, 0), mode="replicate"))


class ChannelNorm(nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def _normed(inputs: int, outputs: int) -> list[nn.Module]:
    return [ChannelNorm(inputs, 1e-6), nn.SiLU(), CausalConv(inputs, outputs)]


class VideoDecoder(nn.Sequential):
    """A video diffusion model's decoder, with causal layers and RMS norms over channels."""

    def __init__(self, widths: tuple[int, ...] = (384, 192, 96, 96)) -> None:
        layers: list[nn.Module] = [CausalConv(16, widths[0])]
        for level, width in enumerate(widths):
            layers += [_Skipped(*_normed(width, width), *_normed(width, width)) for _ in range(2)]
            if level < len(widths) - 1:
                grow = nn.Upsample(scale_factor=(2.0 if level < 2 else 1.0, 2.0, 2.0))
                layers += [grow, nn.Conv3d(width, widths[level + 1], (1, 3, 3), padding=(0, 1, 1))]
        super().__init__(*layers, *_normed(widths[-1], 3))
