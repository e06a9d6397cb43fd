# The graphs whose searches are recorded in src/fe_tuner/recordings.
defaults: {layout: nhwc}
graphs:
  - {name: resnet_stem, op: conv, x: [32, 3, 224, 224], w: [64, 3, 7, 7], stride: 2, padding: 3}
  - {name: resnet_3x3, op: conv, x: [32, 64, 56, 56], w: [64, 64, 3, 3], padding: 1}
  - {name: resnet_1x1_wgrad, op: conv_wgrad, x: [32, 256, 56, 56], w: [64, 256, 1, 1], dtype: float32, layout: nchw}
  - {name: resnext_dgrad, op: conv_dgrad, x: [32, 1024, 14, 14], w: [1024, 32, 3, 3], stride: 2, padding: 1, groups: 32}
  - {name: long_sum_wgrad, op: conv_wgrad, x: [768, 32, 31, 31], w: [48, 32, 5, 5], stride: 2, padding: 1, dtype: bfloat16}
  - {name: attention_backward, op: sdpa_backward, q: [8, 12, 197, 64], dtype: bfloat16}
