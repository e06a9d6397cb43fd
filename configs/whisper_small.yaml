# Whisper small for 8 clips of 30 s: the encoder's stem and one of its 12 blocks, and one decoding step's attention.
# Source: Radford et al., "Robust Speech Recognition via Large-Scale Weak Supervision" (2022).
defaults: {op: matmul, dtype: float16, layout: nt, bias: true}
stem: &stem {op: conv, layout: nhwc, padding: 1, activation: gelu}
attention: &attention {op: sdpa, layout: bshd}
graphs:
  - {<<: *stem, name: encoder.conv1, x: [8, 80, 3000], w: [768, 80, 3]}
  - {<<: *stem, name: encoder.conv2, x: [8, 768, 3000], w: [768, 768, 3], stride: 2}
  - {name: encoder.qkv, a: [8, 1500, 768], b: [768, 2304]}
  - {<<: *attention, name: encoder.attention, q: [8, 12, 1500, 64], packed_qkv: true}
  - {name: encoder.attention_out, a: [8, 1500, 768], b: [768, 768], residual: true}
  - {name: encoder.mlp_in, a: [8, 1500, 768], b: [768, 3072], activation: gelu}
  - {name: encoder.mlp_out, a: [8, 1500, 3072], b: [3072, 768], residual: true}
  - {<<: *attention, name: decoder.self_attention, q: [8, 12, 1, 64], k: [8, 12, 448, 64], lengths: true}
  - {<<: *attention, name: decoder.cross_attention, q: [8, 12, 1, 64], k: [8, 12, 1500, 64]}
