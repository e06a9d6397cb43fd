"""Small instances of real architectures, with random weights. Each builder gives a model and its inputs."""

import pytest
import torch
from backend_cases import Net
from torch import nn
from torch.nn import functional as F


def _dense_block(net, x):
    features = [x]
    for layer in net.layers[:-1]:
        features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.2, inplace=True))
    return net.layers[-1](torch.cat(features, 1)) * 0.2 + x


def _upscale(net, x):
    x = net.first(x)
    x = x + net.after(net.blocks(x) * 0.2 + x)
    return net.last(F.leaky_relu(net.up(F.interpolate(x, scale_factor=2)), 0.2))


def upscaler():
    """Of residual dense blocks."""

    def conv(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    def block():
        return Net(_dense_block, layers=nn.ModuleList(conv(32 + 16 * n, 32 if n == 4 else 16) for n in range(5)))

    parts = {"first": conv(3, 32), "after": conv(32, 32), "up": conv(32, 32), "last": conv(32, 3)}
    return Net(_upscale, blocks=nn.Sequential(block(), block(), block()), **parts), [torch.rand(1, 3, 48, 40)]


def whisper_encoder():
    whisper = pytest.importorskip("transformers.models.whisper.modeling_whisper")
    config = whisper.WhisperConfig(encoder_layers=2)  # otherwise the smallest published one
    model = Net(lambda net, x: net.encoder(x).last_hidden_state, encoder=whisper.WhisperEncoder(config))
    return model, [torch.randn(2, 80, 3000)]


def unet_with_a_lora():
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "block_out_channels": (32, 64)}
    blocks["up_block_types"] = ("UpBlock2D", "CrossAttnUpBlock2D")
    unet = diffusers.UNet2DConditionModel(layers_per_block=1, cross_attention_dim=32, attention_head_dim=2, **blocks)
    layers = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "conv1", "conv2"]
    unet.add_adapter(peft.LoraConfig(r=8, lora_alpha=4, target_modules=layers, init_lora_weights=False))
    model = Net(lambda net, x, time, text: net.unet(x, time, text).sample, unet=unet)
    return model, [torch.randn(2, 4, 16, 16), torch.tensor([10.0, 500.0]), torch.randn(2, 77, 32)]


def vae_decoder():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(32, 64), **blocks)
    return Net(lambda net, z: net.vae.decode(z).sample / 2 + 0.5, vae=vae), [torch.randn(2, 4, 24, 16)]


REAL_MODELS = (upscaler, whisper_encoder, unet_with_a_lora, vae_decoder)
