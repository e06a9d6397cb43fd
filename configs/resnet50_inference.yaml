# ResNet-50 for inference: every convolution with its batch norm folded into a bias, and the ReLU and the residual
# that follow it. examples/resnet50.py runs the whole model on these plans.
# Source: He et al., "Deep Residual Learning for Image Recognition" (2015), as in torchvision's resnet50.
defaults: {op: conv, dtype: float16, layout: nhwc, bias: true, activation: relu, buckets: {batch: [1, 32]}}
graphs:
  - {name: stem, x: [1, 3, 224, 224], w: [64, 3, 7, 7], stride: 2, padding: 3}

  - {name: layer1.first_reduce, x: [1, 64, 56, 56], w: [64, 64, 1, 1]}
  - {name: layer1.shortcut, x: [1, 64, 56, 56], w: [256, 64, 1, 1], activation: null}
  - {name: layer1.expand, x: [1, 64, 56, 56], w: [256, 64, 1, 1], residual: true}
  - {name: layer1.reduce, x: [1, 256, 56, 56], w: [64, 256, 1, 1]}
  - {name: layer1.spatial, x: [1, 64, 56, 56], w: [64, 64, 3, 3], padding: 1}

  - {name: layer2.first_reduce, x: [1, 256, 56, 56], w: [128, 256, 1, 1]}
  - {name: layer2.first_spatial, x: [1, 128, 56, 56], w: [128, 128, 3, 3], stride: 2, padding: 1}
  - {name: layer2.shortcut, x: [1, 256, 56, 56], w: [512, 256, 1, 1], stride: 2, activation: null}
  - {name: layer2.expand, x: [1, 128, 28, 28], w: [512, 128, 1, 1], residual: true}
  - {name: layer2.reduce, x: [1, 512, 28, 28], w: [128, 512, 1, 1]}
  - {name: layer2.spatial, x: [1, 128, 28, 28], w: [128, 128, 3, 3], padding: 1}

  - {name: layer3.first_reduce, x: [1, 512, 28, 28], w: [256, 512, 1, 1]}
  - {name: layer3.first_spatial, x: [1, 256, 28, 28], w: [256, 256, 3, 3], stride: 2, padding: 1}
  - {name: layer3.shortcut, x: [1, 512, 28, 28], w: [1024, 512, 1, 1], stride: 2, activation: null}
  - {name: layer3.expand, x: [1, 256, 14, 14], w: [1024, 256, 1, 1], residual: true}
  - {name: layer3.reduce, x: [1, 1024, 14, 14], w: [256, 1024, 1, 1]}
  - {name: layer3.spatial, x: [1, 256, 14, 14], w: [256, 256, 3, 3], padding: 1}

  - {name: layer4.first_reduce, x: [1, 1024, 14, 14], w: [512, 1024, 1, 1]}
  - {name: layer4.first_spatial, x: [1, 512, 14, 14], w: [512, 512, 3, 3], stride: 2, padding: 1}
  - {name: layer4.shortcut, x: [1, 1024, 14, 14], w: [2048, 1024, 1, 1], stride: 2, activation: null}
  - {name: layer4.expand, x: [1, 512, 7, 7], w: [2048, 512, 1, 1], residual: true}
  - {name: layer4.reduce, x: [1, 2048, 7, 7], w: [512, 2048, 1, 1]}
  - {name: layer4.spatial, x: [1, 512, 7, 7], w: [512, 512, 3, 3], padding: 1}
