# The graphs whose knob searches are recorded in benchmarks/recordings: layers of ResNet-50 and GoogLeNet.
defaults: {op: conv, layout: nhwc}
graphs:
  - {name: 3x3_batch_1, x: [1, 256, 14, 14], w: [256, 256, 3, 3], padding: 1}
  - {name: 3x3_batch_32, x: [32, 512, 7, 7], w: [512, 512, 3, 3], padding: 1}
  - {name: 5x5_narrow, x: [4, 48, 7, 7], w: [128, 48, 5, 5], padding: 2, dtype: float32, layout: nchw}
  - {name: strided_dgrad, op: conv_dgrad, x: [8, 256, 28, 28], w: [256, 256, 3, 3], stride: 2, padding: 1}
  - {name: 1x1_dgrad, op: conv_dgrad, x: [32, 256, 56, 56], w: [64, 256, 1, 1]}
  - {name: 1x1_wgrad, op: conv_wgrad, x: [32, 64, 56, 56], w: [64, 64, 1, 1]}
  - {name: 3x3_wgrad, op: conv_wgrad, x: [8, 64, 56, 56], w: [64, 64, 3, 3], padding: 1, dtype: float32, layout: nchw}
  - {name: stem_wgrad, op: conv_wgrad, x: [4, 3, 224, 224], w: [64, 3, 7, 7], stride: 2, padding: 3}
