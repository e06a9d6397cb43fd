defaults: {limit: 2}
graphs:
  - {name: plain, op: conv, x: [8, 64, 28, 28], w: [64, 64, 3, 3], padding: 1, layout: nhwc}
  - {name: relu, op: conv, x: [8, 64, 28, 28], w: [64, 64, 3, 3], padding: 1, layout: nhwc, bias: true, activation: relu}
  - {name: fused, op: conv, x: [8, 64, 28, 28], w: [64, 64, 1, 1], layout: nhwc, bias: true, residual: true, activation: silu}
  - {name: folded, op: conv, x: [4, 8, 512], w: [8, 8, 3], padding: causal, layout: nhwc}
  - {name: banded, op: conv, x: [2, 8, 48, 48], w: [8, 1, 15, 15], padding: 7, groups: 8}
  - {name: wgrad, op: conv_wgrad, x: [4, 16, 30, 30], w: [3, 16, 3, 3], padding: 1}
  - {name: norm, op: group_norm, x: [2, 64, 16, 16], groups: 8, activation: silu, layout: nhwc}
  - {name: decode, op: sdpa, q: [2, 8, 1, 64], k: [2, 2, 512, 64], page_size: 16}
  - {name: paged, op: sdpa, q: [2, 8, 1, 64], k: [2, 2, 256, 64], page_size: 16}
  - {name: padded, op: sdpa_backward, q: [2, 4, 256, 64], lengths: true}
