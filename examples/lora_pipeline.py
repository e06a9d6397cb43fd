"""Ships a diffusion pipeline's U-Net and decoder as saved models, and swaps LoRAs in them. The weights are random.

pip install diffusers peft
python examples/lora_pipeline.py save build/
python examples/lora_pipeline.py serve build/
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

import fe_tuner.pytorch

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


def new_pipeline() -> StableDiffusionPipeline:
    """A small one, with no text encoder. `from_pretrained` gives a real one."""
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = UNet2DConditionModel(block_out_channels=[64], layers_per_block=1, cross_attention_dim=64, **blocks)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    parts = {"unet": unet.eval(), "vae": AutoencoderKL().eval(), "scheduler": scheduler}
    pipeline = StableDiffusionPipeline(**parts, **absent, requires_safety_checker=False).to(DEVICE, DTYPE)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def merge(unet: UNet2DConditionModel, base: dict[str, torch.Tensor], seed: int) -> None:
    """Put a LoRA into the weights, in the place of any other, and leave the U-Net with the modules that were saved."""
    unet.load_state_dict(base)
    torch.manual_seed(seed)  # `load_lora_adapter` reads a real one
    unet.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v", "conv1"], init_lora_weights=False))
    unet.fuse_lora()
    unet.unload_lora()


def draw(pipeline: StableDiffusionPipeline, height: int, width: int) -> torch.Tensor:
    random = torch.Generator().manual_seed(0)
    prompt = torch.randn(1, 77, 64, generator=random).to(DEVICE, DTYPE)
    settings = {"num_inference_steps": 2, "generator": random, "output_type": "pt"}
    return pipeline(
        prompt_embeds=prompt, negative_prompt_embeds=prompt * 0, height=height, width=width, **settings
    ).images


def keeping_calls(function: Callable[..., Any], calls: list[dict[Any, Any]]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        calls.append(dict(enumerate(args)) | kwargs)
        return function(*args, **kwargs)

    return call


def save(folder: Path) -> None:
    pipeline, steps, decodings = new_pipeline(), [], []
    # The examples must be the pipeline's own calls, with all their keywords.
    pipeline.unet.forward = keeping_calls(pipeline.unet.forward, steps)
    pipeline.vae.decode = keeping_calls(pipeline.vae.decode, decodings)
    for size in ((16, 16), (24, 32)):
        draw(pipeline, *size)
    del pipeline.unet.forward, pipeline.vae.decode
    fe_tuner.pytorch.save(pipeline.unet, folder / "unet.zip", steps, constant_weights=True)
    fe_tuner.pytorch.save(pipeline.vae.decode, folder / "decoder.zip", decodings, constant_weights=True)


def serve(folder: Path) -> None:
    pipeline = new_pipeline()
    unet, decode = pipeline.unet, pipeline.vae.decode
    fast = fe_tuner.pytorch.load(unet, folder / "unet.zip"), fe_tuner.pytorch.load(decode, folder / "decoder.zip")
    base = copy.deepcopy(unet.state_dict())
    for lora, size in enumerate([(16, 16), (16, 16), (24, 16)]):
        merge(unet, base, lora)
        fe_tuner.pytorch.refresh(unet)
        images = []
        for pipeline.unet, pipeline.vae.decode in (fast, (unet, decode)):
            images.append(draw(pipeline, *size))
        error = (images[0] - images[1]).abs().max()
        print(f"LoRA {lora} at {size}: the image is within {error:.0e} of eager's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["save", "serve"])
    parser.add_argument("folder", type=Path)
    settings = parser.parse_args()
    {"save": save, "serve": serve}[settings.action](settings.folder)
