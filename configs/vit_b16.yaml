# ViT-B/16 for inference at batch 32: the patch embedding and one encoder block, of which there are 12.
# Source: Dosovitskiy et al., "An Image is Worth 16x16 Words" (2020), as in timm's vit_base_patch16_224.
defaults: {op: matmul, dtype: bfloat16, layout: nt, bias: true}
graphs:
  - {name: patches, op: conv, x: [32, 3, 224, 224], w: [768, 3, 16, 16], stride: 16, layout: nhwc}
  - {name: qkv, a: [32, 197, 768], b: [768, 2304]}
  - {name: attention, op: sdpa, q: [32, 12, 197, 64], packed_qkv: true}
  - {name: attention_out, a: [32, 197, 768], b: [768, 768], residual: true}
  - {name: mlp_in, a: [32, 197, 768], b: [768, 3072], activation: gelu}
  - {name: mlp_out, a: [32, 197, 3072], b: [3072, 768], residual: true}
