"""Networks of well-known kinds that torchvision, timm and transformers lack."""

import itertools

import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    """The block of diffusion models. With `embedding`, it adds a vector for each sample."""

    def __init__(self, inputs: int, outputs: int, embedding: int = 0) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, inputs, 1e-6), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(32, outputs, 1e-6), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.project = nn.Linear(embedding, outputs) if embedding else None
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: torch.Tensor, embedding: torch.Tensor | None = None) -> torch.Tensor:
        y = self.conv1(functional.silu(self.norm1(x)))
        if self.project:
            y = y + self.project(functional.silu(embedding))[:, :, None, None]
        return self.shortcut(x) + self.conv2(functional.silu(self.norm2(y)))


class SelfAttention(nn.Module):
    def __init__(self, channels: int, head: int) -> None:
        super().__init__()
        self.norm, self.head = nn.GroupNorm(32, channels, 1e-6), head
        self.qkv, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(tokens).unflatten(2, (3, -1, self.head)).permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.out(mixed).transpose(1, 2).reshape(x.shape)


def upsampler(channels: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2.0), nn.Conv2d(channels, channels, 3, padding=1))


def head(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs, 1e-6), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class Decoder(nn.Sequential):
    """A latent diffusion model's image decoder, with Stable Diffusion's sizes."""

    def __init__(self) -> None:
        layers = [nn.Conv2d(4, 512, 3, padding=1), Residual(512, 512), SelfAttention(512, 512), Residual(512, 512)]
        for inputs, outputs in ((512, 512), (512, 512), (512, 256), (256, 128)):
            layers += [Residual(inputs, outputs), Residual(outputs, outputs), Residual(outputs, outputs)]
            layers += [upsampler(outputs)] if outputs > 128 else []
        super().__init__(*layers, head(128, 3))


class DiffusionUnet(nn.Module):
    """An unconditional denoiser of three levels, with attention at the lowest. Each sample has a step of its own."""

    def __init__(self, widths: tuple[int, ...] = (192, 384, 576), embedding: int = 768) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(192, embedding), nn.SiLU(), nn.Linear(embedding, embedding))
        self.stem, self.head = nn.Conv2d(4, widths[0], 3, padding=1), head(widths[0], 4)
        self.down, self.up, skips, width = nn.ModuleList(), nn.ModuleList(), [widths[0]], widths[0]
        for level in widths:
            for _ in range(2):
                self.down.append(Residual(width, level, embedding))
                skips.append(width := level)
            if level != widths[-1]:
                self.down.append(nn.Conv2d(width, width, 3, stride=2, padding=1))
                skips.append(width)
        self.middle, self.attention = Residual(width, width, embedding), SelfAttention(width, 64)
        for level in reversed(widths):
            for _ in range(3):
                self.up.append(Residual(width + skips.pop(), level, embedding))
                width = level
            if level != widths[0]:
                self.up.append(upsampler(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        angles = torch.arange(len(x), device=x.device)[:, None] * torch.logspace(0, -4, 96, device=x.device)
        embedding = self.embed(torch.cat([angles.cos(), angles.sin()], 1).to(x.dtype))
        skips = [x := self.stem(x)]
        for block in self.down:
            skips.append(x := block(x, embedding) if isinstance(block, Residual) else block(x))
        x = self.attention(self.middle(x, embedding))
        for block in self.up:
            x = block(torch.cat([x, skips.pop()], 1), embedding) if isinstance(block, Residual) else block(x)
        return self.head(x)


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layers: list[nn.Module] = []
    for conv in (nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)):
        layers += [conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


class Unet3d(nn.Module):
    """A segmenter of medical volumes, in the manner of nnU-Net."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([_stage(4, widths[0]), *(_stage(*pair, stride=2) for pair in pairs)])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(pairs))
        self.up = nn.ModuleList(_stage(2 * narrow, narrow) for narrow, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        skips.pop()
        for grow, stage in zip(self.grow, self.up):
            x = stage(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)
