# Layers of real models whose shapes suit the tensor cores badly: stems, patch embeddings, few output channels,
# and grouped and transposed convolutions, in one, two and three dimensions.
defaults: {op: conv, dtype: float16, sweep: {layout: [nhwc, nchw]}}
graphs:
  - {name: resnet50.stem, x: [32, 3, 224, 224], w: [64, 3, 7, 7], stride: 2, padding: 3}
  - {name: resnet50.stem.wgrad, op: conv_wgrad, x: [32, 3, 224, 224], w: [64, 3, 7, 7], stride: 2, padding: 3}
  - {name: resnext50.grouped, x: [32, 128, 56, 56], w: [128, 4, 3, 3], padding: 1, groups: 32}
  - {name: resnext50.grouped.dgrad, op: conv_dgrad, x: [32, 256, 56, 56], w: [256, 8, 3, 3], stride: 2, padding: 1, groups: 32}
  - {name: convnext_t.stem, x: [32, 3, 224, 224], w: [96, 3, 4, 4], stride: 4}
  - {name: vit_b16.patches, x: [32, 3, 224, 224], w: [768, 3, 16, 16], stride: 16}
  - {name: sd_vae.encoder_in, x: [1, 3, 512, 512], w: [128, 3, 3, 3], padding: 1}
  - {name: sd_vae.decoder_out, x: [1, 128, 512, 512], w: [3, 128, 3, 3], padding: 1}
  - {name: dcgan.output, op: conv_transpose, x: [128, 64, 32, 32], w: [64, 3, 4, 4], stride: 2, padding: 1}
  - {name: wav2vec2.stem, x: [8, 1, 160000], w: [512, 1, 10], stride: 5}
  - {name: hifigan.upsample, op: conv_transpose, x: [4, 256, 4096], w: [256, 128, 16], stride: 8, padding: 4}
  - {name: r3d_18.stem, x: [8, 3, 16, 112, 112], w: [64, 3, 3, 7, 7], stride: [1, 2, 2], padding: [1, 3, 3]}
