# The main layers of Stable Diffusion 1.5's U-Net, for one 512x512 image with guidance, which makes a batch of 2.
# Source: Rombach et al., "High-Resolution Image Synthesis with Latent Diffusion Models" (2022), with the sizes of
# version 1.5: 320, 640, 1280 and 1280 channels, 8 heads, and 77 text tokens.
defaults: {op: conv, dtype: float16, layout: nhwc, bias: true, padding: 1}
attention: &attention {op: sdpa, layout: bshd}
graphs:
  - {name: conv_in, x: [2, 4, 64, 64], w: [320, 4, 3, 3]}
  - {name: conv_out, x: [2, 320, 64, 64], w: [4, 320, 3, 3]}

  - {name: level1.block, x: [2, 320, 64, 64], w: [320, 320, 3, 3], sweep: {residual: [false, true]}}
  - {name: level1.downsample, x: [2, 320, 64, 64], w: [320, 320, 3, 3], stride: 2}
  - {name: level1.merge, x: [2, 640, 64, 64], w: [320, 640, 3, 3]}
  - {<<: *attention, name: level1.self_attention, q: [2, 8, 4096, 40]}
  - {<<: *attention, name: level1.cross_attention, q: [2, 8, 4096, 40], k: [2, 8, 77, 40]}

  - {name: level2.widen, x: [2, 320, 32, 32], w: [640, 320, 3, 3]}
  - {name: level2.block, x: [2, 640, 32, 32], w: [640, 640, 3, 3], sweep: {residual: [false, true]}}
  - {name: level2.downsample, x: [2, 640, 32, 32], w: [640, 640, 3, 3], stride: 2}
  - {name: level2.merge, x: [2, 1280, 32, 32], w: [640, 1280, 3, 3]}
  - {name: level2.upsample, x: [2, 640, 64, 64], w: [640, 640, 3, 3]}
  - {<<: *attention, name: level2.self_attention, q: [2, 8, 1024, 80]}
  - {<<: *attention, name: level2.cross_attention, q: [2, 8, 1024, 80], k: [2, 8, 77, 80]}

  - {name: level3.widen, x: [2, 640, 16, 16], w: [1280, 640, 3, 3]}
  - {name: level3.block, x: [2, 1280, 16, 16], w: [1280, 1280, 3, 3], sweep: {residual: [false, true]}}
  - {name: level3.downsample, x: [2, 1280, 16, 16], w: [1280, 1280, 3, 3], stride: 2}
  - {name: level3.merge, x: [2, 2560, 16, 16], w: [1280, 2560, 3, 3]}
  - {name: level3.upsample, x: [2, 1280, 32, 32], w: [1280, 1280, 3, 3]}
  - {<<: *attention, name: level3.self_attention, q: [2, 8, 256, 160]}
  - {<<: *attention, name: level3.cross_attention, q: [2, 8, 256, 160], k: [2, 8, 77, 160]}

  - {name: level4.block, x: [2, 1280, 8, 8], w: [1280, 1280, 3, 3], sweep: {residual: [false, true]}}
  - {name: level4.merge, x: [2, 2560, 8, 8], w: [1280, 2560, 3, 3]}
