# A step of decoding against a KV cache, with lengths and with pages.
defaults: {op: sdpa, dtype: bfloat16, layout: bshd}
graphs:
  - {name: lengths, q: [1, 32, 1, 128], k: [1, 8, 8192, 128], lengths: true, sweep: {batch: [1, 4, 32]}}
  - {name: pages, q: [1, 32, 1, 128], k: [1, 8, 8192, 128], page_size: 16, sweep: {batch: [1, 4, 32]}}
  - {name: long_pages, q: [1, 64, 1, 128], k: [1, 8, 65536, 128], page_size: 64}
  - {name: four_drafts, q: [8, 28, 4, 128], k: [8, 4, 12288, 128], causal: bottom_right, page_size: 32}
