# The attention of Llama 3 8B: 32 query heads that share 8 KV heads, each of size 128.
# Source: Grattafiori et al., "The Llama 3 Herd of Models" (2024).
defaults: {op: sdpa, dtype: bfloat16, layout: bshd}
graphs:
  - {name: prefill, q: [1, 32, 2048, 128], k: [1, 8, 2048, 128], causal: true}
  - name: training
    q: [2, 32, 2048, 128]
    k: [2, 8, 2048, 128]
    causal: true
    stats: true
    sweep: {pass: [forward, backward]}
  - name: decode
    q: [1, 32, 1, 128]
    k: [1, 8, 512, 128]
    buckets: {batch: [1, 8], kv_len: [512, 4096]}
