# ConvNeXt-T for inference at batch 32. With channels last, its pointwise layers are matrix products, and the layer
# scale folds into the second.
# Source: Liu et al., "A ConvNet for the 2020s" (2022), as in torchvision's convnext_tiny.
defaults: {op: conv, dtype: float16, layout: nhwc, bias: true}
linear: &linear {op: matmul, layout: nt}
graphs:
  - {name: stem, x: [32, 3, 224, 224], w: [96, 3, 4, 4], stride: 4}

  - {name: stage1.depthwise, x: [32, 96, 56, 56], w: [96, 1, 7, 7], padding: 3, groups: 96}
  - {<<: *linear, name: stage1.expand, a: [32, 3136, 96], b: [96, 384], activation: gelu}
  - {<<: *linear, name: stage1.project, a: [32, 3136, 384], b: [384, 96], residual: true}

  - {name: stage2.downsample, x: [32, 96, 56, 56], w: [192, 96, 2, 2], stride: 2}
  - {name: stage2.depthwise, x: [32, 192, 28, 28], w: [192, 1, 7, 7], padding: 3, groups: 192}
  - {<<: *linear, name: stage2.expand, a: [32, 784, 192], b: [192, 768], activation: gelu}
  - {<<: *linear, name: stage2.project, a: [32, 784, 768], b: [768, 192], residual: true}

  - {name: stage3.downsample, x: [32, 192, 28, 28], w: [384, 192, 2, 2], stride: 2}
  - {name: stage3.depthwise, x: [32, 384, 14, 14], w: [384, 1, 7, 7], padding: 3, groups: 384}
  - {<<: *linear, name: stage3.expand, a: [32, 196, 384], b: [384, 1536], activation: gelu}
  - {<<: *linear, name: stage3.project, a: [32, 196, 1536], b: [1536, 384], residual: true}

  - {name: stage4.downsample, x: [32, 384, 14, 14], w: [768, 384, 2, 2], stride: 2}
  - {name: stage4.depthwise, x: [32, 768, 7, 7], w: [768, 1, 7, 7], padding: 3, groups: 768}
  - {<<: *linear, name: stage4.expand, a: [32, 49, 768], b: [768, 3072], activation: gelu}
  - {<<: *linear, name: stage4.project, a: [32, 49, 3072], b: [3072, 768], residual: true}
