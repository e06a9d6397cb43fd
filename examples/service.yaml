graphs:
  - {name: edges, op: conv, x: [1, 1, 28, 28], w: [2, 1, 3, 3], dtype: float16, buckets: {batch: [1, 8, 32]}}
