"""torchvision's ResNet-50 with its batch norms folded, and every convolution run by a preloaded plan.

fe-tuner tune configs/resnet50_inference.yaml
python examples/resnet50.py [--batch 32] [--weights DEFAULT]
"""

import argparse
import copy
import sys
from pathlib import Path

import torch
import torchvision
from torch.nn.utils.fusion import fuse_conv_bn_eval

import fe_tuner

WORKLOAD = Path(__file__).parent.parent / "configs" / "resnet50_inference.yaml"


def layer(plan, conv, norm):
    """A convolution with its batch norm, and whatever else the plan does after it."""
    folded = fuse_conv_bn_eval(conv, norm)
    w = folded.weight.detach().to(torch.float16, memory_format=torch.channels_last)
    bias = folded.bias.detach().half()
    return lambda x, *residual: plan(x, w, bias, *residual)


def bottleneck(select, stage, block):
    first = "first_" if block.downsample else ""
    reduce = layer(select(f"{stage}.{first}reduce"), block.conv1, block.bn1)
    spatial = layer(select(f"{stage}.{first if block.stride > 1 else ''}spatial"), block.conv2, block.bn2)
    expand = layer(select(f"{stage}.expand"), block.conv3, block.bn3)
    shortcut = layer(select(f"{stage}.shortcut"), *block.downsample) if block.downsample else lambda x: x
    return lambda x: expand(spatial(reduce(x)), shortcut(x))


def on_plans(model, plans, batch):
    def select(name):
        return plans.select(name, batch=batch)

    steps = [layer(select("stem"), model.conv1, model.bn1), model.maxpool]
    for stage in ("layer1", "layer2", "layer3", "layer4"):
        steps += [bottleneck(select, stage, block) for block in getattr(model, stage)]

    def forward(images):
        x = images.to(torch.float16, memory_format=torch.channels_last)
        for step in steps:
            x = step(x)
        return model.fc(x.float().mean((2, 3)))

    return forward


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, choices=[1, 32], default=32)
    parser.add_argument("--weights", help="torchvision's name for pretrained weights; by default they are random")
    settings = parser.parse_args()

    plans = fe_tuner.preload(WORKLOAD, on_miss="error")
    torch.manual_seed(0)
    model = torchvision.models.resnet50(weights=settings.weights).cuda()
    for _ in range(0 if settings.weights else 10):  # gives the batch norms statistics to fold
        model(torch.randn(8, 3, 224, 224, device="cuda"))
    images = torch.randn(settings.batch, 3, 224, 224, device="cuda")

    ours = on_plans(model.eval(), plans, settings.batch)(images)
    half, exact = (copy.deepcopy(model).to(dtype)(images.to(dtype)) for dtype in (torch.float16, torch.float64))
    our_error, their_error = (((logits - exact).norm() / exact.norm()).item() for logits in (ours, half))
    print(f"{plans}. The logits' error against float64: {our_error:.1e}, and {their_error:.1e} in PyTorch's float16")
    if not our_error <= 2 * their_error:
        sys.exit("The logits do not agree.")


if __name__ == "__main__":
    main()
