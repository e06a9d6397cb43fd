"""Draws layers at random from the training steps of many models, and prints them as a workload.

    python -m benchmarks.search.draw_layers > benchmarks/search/typical_layers.yaml

Each model is traced on meta tensors, channels last, in bfloat16. Every pass of every distinct layer is equally likely.
Needs torchvision and timm, and no GPU.
"""

import argparse
import random

import timm
import torch
import torchvision

import fe_tuner
import fe_tuner.pytorch

TORCHVISION = """
    alexnet vgg16 squeezenet1_1 resnet18 resnet50 resnext50_32x4d wide_resnet50_2 densenet121 googlenet inception_v3
    mobilenet_v2 mobilenet_v3_large mnasnet1_0 shufflenet_v2_x1_0 efficientnet_b0 efficientnet_v2_s regnet_y_1_6gf
    regnet_x_3_2gf convnext_tiny swin_t vit_b_16
"""
TIMM = """
    resnest50d res2net50_26w_4s seresnext26d_32x4d dla34 dpn68 hrnet_w18_small cspdarknet53 repvgg_a2 ghostnet_100
    mobilevit_s legacy_xception nfnet_l0 poolformer_s12 ese_vovnet39b rexnet_100
"""
BATCHES = (8, 16, 32, 64)


def traced_layers(seeded: random.Random) -> dict[fe_tuner.Graph, str]:
    makers = dict.fromkeys(TORCHVISION.split(), torchvision.models.get_model)
    makers |= dict.fromkeys(TIMM.split(), timm.create_model)
    layers: dict[fe_tuner.Graph, str] = {}
    for name, make in makers.items():
        model = make(name).to("meta", torch.bfloat16, memory_format=torch.channels_last)
        size = 299 if "ception" in name else 224
        x = torch.empty(seeded.choice(BATCHES), size, size, 3, device="meta", dtype=torch.bfloat16).permute(0, 3, 1, 2)
        for path, graph in fe_tuner.pytorch.trace(model.eval(), x, backward=True).graphs.items():
            if graph.op.startswith("conv"):
                layers.setdefault(graph, f"{name}.{path.partition('[')[0]}.{graph.op.removeprefix('conv_')}")
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=60)
    settings = parser.parse_args()
    seeded = random.Random(settings.seed)
    layers = traced_layers(seeded)
    models = len(TORCHVISION.split() + TIMM.split())
    print(
        f"# {settings.count} of {len(layers)} passes of {models} models, by draw_layers.py with seed {settings.seed}."
    )
    print("defaults: {dtype: bfloat16, layout: nhwc}\ngraphs:")
    for graph in sorted(seeded.sample(list(layers), settings.count), key=layers.__getitem__):
        given = {key: value for key, value in graph.arguments.items() if key != "dtype" and value != "nhwc"}
        fields = ", ".join(f"{key}: {str(value).lower()}" for key, value in given.items())
        print(f"  - {{name: {layers[graph]}, op: {graph.op}, {fields}}}")


if __name__ == "__main__":
    main()
