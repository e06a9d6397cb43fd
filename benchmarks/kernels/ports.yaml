# Layers of the kinds on which the CUDA kernels win, for ports.py. The families take turns, in case time runs out.
defaults: {dtype: float16, layout: nhwc}
graphs:
  - {name: depthwise_7, op: conv, x: [32, 96, 56, 56], w: [96, 1, 7, 7], padding: 3, groups: 96, bias: true}
  - {name: unet_norm, op: group_norm, x: [8, 320, 64, 64], groups: 32, activation: silu}
  - {name: stem, op: conv, x: [32, 3, 224, 224], w: [64, 3, 7, 7], stride: 2, padding: 3}
  - {name: depthwise_3, op: conv, x: [32, 144, 56, 56], w: [144, 1, 3, 3], padding: 1, groups: 144, bias: true, activation: relu6}
  - {name: small_norm, op: group_norm, x: [2, 1280, 16, 16], groups: 32, activation: silu}
  - {name: channels_first, op: conv, x: [32, 128, 28, 28], w: [128, 128, 3, 3], padding: 1, bias: true, activation: silu, layout: nchw}
  - {name: small_depthwise, op: conv, x: [8, 56, 14, 14], w: [56, 1, 3, 3], padding: 1, groups: 56}
  - {name: depthwise_wgrad, op: conv_wgrad, x: [32, 192, 28, 28], w: [192, 1, 7, 7], padding: 3, groups: 192}
  - {name: vae_norm, op: group_norm, x: [1, 128, 512, 512], groups: 32, activation: silu}
  - {name: rgb_head, op: conv, x: [1, 128, 512, 512], w: [3, 128, 3, 3], padding: 1}
  - {name: strided_dgrad, op: conv_dgrad, x: [32, 96, 112, 112], w: [96, 1, 3, 3], stride: 2, padding: 1, groups: 96}
  - {name: norm_channels_first, op: group_norm, x: [2, 640, 32, 32], groups: 32, activation: silu, layout: nchw}
  - {name: gelu, op: conv, x: [32, 96, 56, 56], w: [384, 96, 1, 1], bias: true, activation: gelu}
  - {name: depthwise_5, op: conv, x: [32, 672, 14, 14], w: [672, 1, 5, 5], stride: 2, padding: 2, groups: 672}
  - {name: small_wgrad, op: conv_wgrad, x: [8, 480, 7, 7], w: [480, 1, 3, 3], padding: 1, groups: 480}
  - {name: patches, op: conv, x: [32, 3, 224, 224], w: [768, 3, 16, 16], stride: 16, layout: nchw}
  - {name: constant_depthwise, op: conv, x: [32, 384, 14, 14], w: [384, 1, 7, 7], padding: 3, groups: 384, bias: true,
     constant_weights: true}
  - {name: upsampling, op: conv_transpose, x: [128, 64, 32, 32], w: [64, 3, 4, 4], stride: 2, padding: 1}
  - {name: narrow_3x3, op: conv, x: [64, 64, 56, 56], w: [64, 64, 3, 3], padding: 1, bias: true, activation: relu}
  - {name: batch_of_one, op: conv, x: [1, 128, 28, 28], w: [128, 128, 3, 3], padding: 1, bias: true, activation: relu}
  - {name: vocoder, op: conv, x: [16, 32, 65536], w: [32, 32, 7], padding: 3, bias: true, residual: true}
  - {name: groups_of_8, op: conv, x: [32, 256, 28, 28], w: [256, 8, 3, 3], padding: 1, groups: 32}
  - {name: residual_1x1, op: conv, x: [64, 64, 56, 56], w: [256, 64, 1, 1], bias: true, residual: true, activation: relu}
  - {name: snake, op: conv, x: [4, 96, 8000], w: [96, 96, 7], padding: 3, epilogue: "y + sin(a * y)**2 / a", operands: {a: channel}}
