graphs:
  - {name: plain, op: conv, x: [2, 16, 8, 8], w: [16, 16, 3, 3], padding: 1, layout: nhwc}
  - {name: form, op: conv, x: [16, 3, 224, 224], w: [256, 3, 14, 14], stride: 14, layout: nhwc, search: deep, budget: 2}
  - {name: lengths, op: sdpa, q: [1, 2, 1, 64], k: [1, 2, 128, 64], lengths: true}
