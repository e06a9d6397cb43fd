# The decoder of Stable Diffusion 1.5's VAE, for one 512x512 image.
# Source: Rombach et al., "High-Resolution Image Synthesis with Latent Diffusion Models" (2022): the KL autoencoder
# with a factor of 8, and 512, 512, 256 and 128 channels.
defaults: {op: conv, dtype: bfloat16, layout: nhwc, bias: true, padding: 1}
graphs:
  - {name: conv_in, x: [1, 4, 64, 64], w: [512, 4, 3, 3]}
  - {name: attention, op: sdpa, q: [1, 1, 4096, 512], layout: bshd}
  - {name: block_64, x: [1, 512, 64, 64], w: [512, 512, 3, 3], sweep: {residual: [false, true]}}
  - {name: block_128, x: [1, 512, 128, 128], w: [512, 512, 3, 3], sweep: {residual: [false, true]}}

  - {name: upsample_256, x: [1, 512, 256, 256], w: [512, 512, 3, 3]}
  - {name: narrow_256, x: [1, 512, 256, 256], w: [256, 512, 3, 3]}
  - {name: shortcut_256, x: [1, 512, 256, 256], w: [256, 512, 1, 1], padding: 0}
  - {name: block_256, x: [1, 256, 256, 256], w: [256, 256, 3, 3], sweep: {residual: [false, true]}}

  - {name: upsample_512, x: [1, 256, 512, 512], w: [256, 256, 3, 3]}
  - {name: narrow_512, x: [1, 256, 512, 512], w: [128, 256, 3, 3]}
  - {name: shortcut_512, x: [1, 256, 512, 512], w: [128, 256, 1, 1], padding: 0}
  - {name: block_512, x: [1, 128, 512, 512], w: [128, 128, 3, 3], sweep: {residual: [false, true]}}
  - {name: conv_out, x: [1, 128, 512, 512], w: [3, 128, 3, 3]}
