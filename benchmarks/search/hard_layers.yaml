# Kinds of layer that cuDNN runs far from the GPU's limit, or not at all.
graphs:
  - {name: vae_attention, op: sdpa, q: [1, 1, 4096, 512]}
  - {name: video_attention, op: sdpa, q: [4096, 8, 16, 40], layout: bshd}
  - {name: window_attention, op: sdpa, q: [1024, 6, 49, 32], sweep: {pass: [forward, backward]}}
  - {name: cross_attention, op: sdpa, q: [2, 8, 4096, 40], k: [2, 8, 77, 40], layout: bshd}
  - {name: float32_attention, op: sdpa, q: [16, 12, 577, 64], dtype: float32, tf32: false, sweep: {pass: [forward, backward]}}
  - {name: groups_of_8, op: conv, x: [64, 256, 28, 28], w: [256, 8, 3, 3], padding: 1, groups: 32, layout: nhwc,
     sweep: {pass: [forward, dgrad, wgrad]}}
  - {name: depthwise_31, op: conv, x: [16, 128, 56, 56], w: [128, 1, 31, 31], padding: 15, groups: 128}
  - {name: blur, op: conv, x: [8, 3, 512, 512], w: [3, 1, 21, 21], groups: 3, dtype: float32}
  - {name: rgb_head_wgrad, op: conv_wgrad, x: [4, 64, 256, 256], w: [3, 64, 3, 3], padding: 1}
  - {name: vocoder_wgrad, op: conv_wgrad, x: [8, 32, 24000], w: [32, 32, 7], padding: 9, dilation: 3}
