"""Models from torchvision, timm, transformers and this folder, with random weights, and one step of each."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.pytorch import media_networks, networks

DTYPE = torch.bfloat16


def _last(model: torch.nn.Module) -> torch.nn.Module:
    return model.to(memory_format=torch.channels_last)


def _torchvision(name: str, **settings: object) -> torch.nn.Module:
    import torchvision

    return _last(torchvision.models.get_model(name, **settings))


def _segmenter() -> torch.nn.Module:
    """DeepLabV3, on a ResNet-50 whose last two stages are dilated."""
    return _torchvision("deeplabv3_resnet50", weights_backbone=None, aux_loss=False)


def _timm(name: str) -> torch.nn.Module:
    import timm

    return _last(timm.create_model(name))


def _whisper_encoder() -> torch.nn.Module:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    small = WhisperConfig(d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072)
    return WhisperEncoder(small)


def _llama() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    return LlamaModel(LlamaConfig(num_hidden_layers=4, **sizes))


def _vocoder() -> torch.nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(initializer_range=0.03))


def _latents(batch: int) -> torch.Tensor:
    return torch.randn(batch, 64, 64, 4).permute(0, 3, 1, 2)


def _volumes(batch: int) -> torch.Tensor:
    return torch.randn(batch, 64, 64, 64, 4).permute(0, 4, 1, 2, 3)


def _clips(batch: int) -> torch.Tensor:
    return torch.randn(batch, 3, 32, 32, 16).permute(0, 4, 1, 2, 3)


def _images(batch: int, size: int = 224) -> torch.Tensor:
    return torch.randn(batch, size, size, 3).permute(0, 3, 1, 2)


class Model(NamedTuple):
    build: Callable[[], torch.nn.Module]
    example: Callable[[int], torch.Tensor] = _images
    large_batch: int = 64
    convolutional: bool = True


MODELS = {
    "ResNet-50": Model(lambda: _torchvision("resnet50")),
    "ResNeXt-50": Model(lambda: _torchvision("resnext50_32x4d")),
    "ConvNeXt-T": Model(lambda: _timm("convnext_tiny")),
    "MobileNetV3": Model(lambda: _timm("mobilenetv3_large_100")),
    "DenseNet-121": Model(lambda: _torchvision("densenet121")),
    "VAE decoder": Model(lambda: _last(networks.Decoder()), _latents, 4),
    "Diffusion U-Net": Model(lambda: _last(networks.DiffusionUnet()), _latents, 8),
    "HiFi-GAN": Model(_vocoder, lambda batch: torch.randn(batch, 256, 80), 16),
    "3-D U-Net": Model(lambda: networks.Unet3d().to(memory_format=torch.channels_last_3d), _volumes, 4),
    "ViT-B/16": Model(lambda: _timm("vit_base_patch16_224"), convolutional=False),
    "Whisper encoder": Model(_whisper_encoder, lambda batch: torch.randn(batch, 80, 3000), 8, False),
    "Llama": Model(_llama, lambda batch: torch.randint(32000, (batch, 1024)), 8, False),
    "Upscaler": Model(lambda: _last(media_networks.Upscaler()), functools.partial(_images, size=128), 8),
    "Detector": Model(lambda: _last(media_networks.Detector()), functools.partial(_images, size=640), 16),
    "Audio codec": Model(media_networks.CodecDecoder, lambda batch: torch.randn(batch, 512, 172), 8),
    "Video decoder": Model(lambda: media_networks.VideoDecoder().to(memory_format=torch.channels_last_3d), _clips, 2),
    "Segmenter": Model(_segmenter, functools.partial(_images, size=512), 8),
    "EfficientNet-B0": Model(lambda: _torchvision("efficientnet_b0")),
}


def output_of(model: Callable[[torch.Tensor], object], x: torch.Tensor) -> torch.Tensor:
    result = model(x)
    return next(iter(result.values())) if isinstance(result, dict) else result


def loss_of(output: torch.Tensor) -> torch.Tensor:
    return output.to(torch.promote_types(output.dtype, torch.float32)).square().mean()


def _settle_batch_norms(model: torch.nn.Module, x: torch.Tensor) -> None:
    """Give them the statistics of a batch, as training would, so that activations stay in float16's range."""
    if norms := [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(x)


class Job(NamedTuple):
    """Inference is in float16. Training is under bfloat16 autocast, with SGD."""

    name: str
    training: bool
    batch: int

    def __str__(self) -> str:
        return f"{self.name}, {'training' if self.training else 'inference'}, batch {self.batch}"

    def build(self, device: str = "cuda") -> torch.nn.Module:
        """The model in float32."""
        with torch.device(device):
            model = MODELS[self.name].build()
            _settle_batch_norms(model, MODELS[self.name].example(16))
        return model

    def make(self, built: torch.nn.Module | None = None, device: str = "cuda") -> tuple[torch.nn.Module, torch.Tensor]:
        with torch.device(device):
            model, x = copy.deepcopy(built) if built else self.build(device), MODELS[self.name].example(self.batch)
        if self.training:
            return model.train(), x
        return model.eval().half(), x.half() if x.is_floating_point() else x

    def autocast(self, device: str = "cuda") -> torch.autocast:
        return torch.autocast(device, DTYPE, enabled=self.training)

    def step(self, model: torch.nn.Module, x: torch.Tensor) -> Callable[[], object]:
        """Each call gets another tensor than the last, with the values of `x`."""
        inputs = itertools.cycle([x.clone() for _ in range(3)])
        if not self.training:
            return torch.no_grad()(lambda: output_of(model, next(inputs)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, fused=True)

        def train() -> None:
            with self.autocast():
                loss = loss_of(output_of(model, next(inputs)))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()  # last, so that another model's steps in between find the allocator as they left it

        return train
