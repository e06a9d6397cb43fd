# One shape with each feature of attention, and decoding steps of Llama 3 8B's size.
defaults: {op: sdpa, dtype: bfloat16, layout: bshd, q: [4, 16, 2048, 128], sweep: {pass: [forward, backward]}}
step: &step {q: [32, 32, 1, 128], k: [32, 8, 4096, 128], sweep: {pass: forward}}
graphs:
  - {name: plain}
  - {name: causal, causal: true}
  - {name: lengths, lengths: true}
  - {name: ragged, ragged: 6656, causal: true}
  - {name: window, causal: true, window: 512}
  - {name: mask, mask: [4, 1, 2048, 2048]}
  - {name: bias, bias: [1, 16, 2048, 2048]}
  - {name: alibi, causal: true, alibi: true}
  - {name: dropout, dropout: 0.1}
  - {name: packed_qkv, packed_qkv: true}
  - {name: fp8, dtype: float8_e4m3fn, sweep: {pass: forward}}
  - {<<: *step, name: decode, lengths: true}
  - {<<: *step, name: decode_pages_of_16, page_size: 16}
  - {<<: *step, name: decode_pages_of_128, page_size: 128}
