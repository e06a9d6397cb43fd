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
  # Up to 8 prompts of up to 2,048 tokens, packed into 8,192.
  - {name: packed_prefill, q: [8, 32, 2048, 128], k: [8, 8, 2048, 128], causal: true, ragged: 8192}
  # A pool of 65,536 tokens that all sequences share.
  - name: paged_decode
    q: [1, 32, 1, 128]
    k: [1, 8, 2048, 128]
    page_size: 16
    pages: 4096
    buckets: {batch: [8, 32], kv_len: [2048, 8192]}
  # The next 512 tokens of a prompt whose start is in the pool already.
  - {name: paged_prefill, q: [1, 32, 512, 128], k: [1, 8, 8192, 128], causal: bottom_right, page_size: 16, pages: 4096}
