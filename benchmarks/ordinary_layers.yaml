# Layers of real models that cuDNN was made for, and attention while a language model decodes.
defaults: {op: conv, dtype: float16, sweep: {layout: [nhwc, nchw, bhsd, bshd]}}
graphs:
  - {name: resnet50.3x3, x: [32, 128, 28, 28], w: [128, 128, 3, 3], padding: 1}
  - {name: resnet50.shortcut.dgrad, op: conv_dgrad, x: [32, 512, 28, 28], w: [1024, 512, 1, 1], stride: 2}
  - {name: convnext_t.depthwise, x: [32, 192, 28, 28], w: [192, 1, 7, 7], padding: 3, groups: 192}
  - {name: convnext_t.downsample, x: [32, 96, 56, 56], w: [192, 96, 2, 2], stride: 2}
  - {name: sd_vae.3x3, x: [1, 512, 64, 64], w: [512, 512, 3, 3], padding: 1}
  - {name: whisper_small.conv1, x: [8, 80, 3000], w: [768, 80, 3], padding: 1}
  - {name: llama3_8b.decode, op: sdpa, q: [1, 32, 1, 128], k: [1, 8, 8192, 128], dtype: bfloat16}
  - {name: llama3_8b.decode_4_queries, op: sdpa, q: [2, 32, 4, 128], k: [2, 8, 8192, 128], dtype: bfloat16}
