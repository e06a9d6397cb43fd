# Every distinct convolution of ResNet-50 at batch 32, in all three passes.
# Source: He et al., "Deep Residual Learning for Image Recognition" (2015), with the stride on the 3x3
# convolution, as in torchvision's resnet50.
# The forward pass has the layer's name, as in "stem", and its gradients are "stem[pass=dgrad]" and "stem[pass=wgrad]".
defaults: {op: conv, dtype: float16, layout: nhwc}
gradients: &gradients {pass: [dgrad, wgrad]}
graphs:
  - &stem {name: stem, x: [32, 3, 224, 224], w: [64, 3, 7, 7], stride: 2, padding: 3}
  - {<<: *stem, sweep: *gradients}

  - &layer1_first_reduce {name: layer1.first_reduce, x: [32, 64, 56, 56], w: [64, 64, 1, 1]}
  - {<<: *layer1_first_reduce, sweep: *gradients}
  - &layer1_spatial {name: layer1.spatial, x: [32, 64, 56, 56], w: [64, 64, 3, 3], padding: 1}
  - {<<: *layer1_spatial, sweep: *gradients}
  - &layer1_expand {name: layer1.expand, x: [32, 64, 56, 56], w: [256, 64, 1, 1]}  # also the shortcut
  - {<<: *layer1_expand, sweep: *gradients}
  - &layer1_reduce {name: layer1.reduce, x: [32, 256, 56, 56], w: [64, 256, 1, 1]}
  - {<<: *layer1_reduce, sweep: *gradients}

  - &layer2_first_reduce {name: layer2.first_reduce, x: [32, 256, 56, 56], w: [128, 256, 1, 1]}
  - {<<: *layer2_first_reduce, sweep: *gradients}
  - &layer2_first_spatial {name: layer2.first_spatial, x: [32, 128, 56, 56], w: [128, 128, 3, 3], stride: 2, padding: 1}
  - {<<: *layer2_first_spatial, sweep: *gradients}
  - &layer2_shortcut {name: layer2.shortcut, x: [32, 256, 56, 56], w: [512, 256, 1, 1], stride: 2}
  - {<<: *layer2_shortcut, sweep: *gradients}
  - &layer2_expand {name: layer2.expand, x: [32, 128, 28, 28], w: [512, 128, 1, 1]}
  - {<<: *layer2_expand, sweep: *gradients}
  - &layer2_reduce {name: layer2.reduce, x: [32, 512, 28, 28], w: [128, 512, 1, 1]}
  - {<<: *layer2_reduce, sweep: *gradients}
  - &layer2_spatial {name: layer2.spatial, x: [32, 128, 28, 28], w: [128, 128, 3, 3], padding: 1}
  - {<<: *layer2_spatial, sweep: *gradients}

  - &layer3_first_reduce {name: layer3.first_reduce, x: [32, 512, 28, 28], w: [256, 512, 1, 1]}
  - {<<: *layer3_first_reduce, sweep: *gradients}
  - &layer3_first_spatial {name: layer3.first_spatial, x: [32, 256, 28, 28], w: [256, 256, 3, 3], stride: 2, padding: 1}
  - {<<: *layer3_first_spatial, sweep: *gradients}
  - &layer3_shortcut {name: layer3.shortcut, x: [32, 512, 28, 28], w: [1024, 512, 1, 1], stride: 2}
  - {<<: *layer3_shortcut, sweep: *gradients}
  - &layer3_expand {name: layer3.expand, x: [32, 256, 14, 14], w: [1024, 256, 1, 1]}
  - {<<: *layer3_expand, sweep: *gradients}
  - &layer3_reduce {name: layer3.reduce, x: [32, 1024, 14, 14], w: [256, 1024, 1, 1]}
  - {<<: *layer3_reduce, sweep: *gradients}
  - &layer3_spatial {name: layer3.spatial, x: [32, 256, 14, 14], w: [256, 256, 3, 3], padding: 1}
  - {<<: *layer3_spatial, sweep: *gradients}

  - &layer4_first_reduce {name: layer4.first_reduce, x: [32, 1024, 14, 14], w: [512, 1024, 1, 1]}
  - {<<: *layer4_first_reduce, sweep: *gradients}
  - &layer4_first_spatial {name: layer4.first_spatial, x: [32, 512, 14, 14], w: [512, 512, 3, 3], stride: 2, padding: 1}
  - {<<: *layer4_first_spatial, sweep: *gradients}
  - &layer4_shortcut {name: layer4.shortcut, x: [32, 1024, 14, 14], w: [2048, 1024, 1, 1], stride: 2}
  - {<<: *layer4_shortcut, sweep: *gradients}
  - &layer4_expand {name: layer4.expand, x: [32, 512, 7, 7], w: [2048, 512, 1, 1]}
  - {<<: *layer4_expand, sweep: *gradients}
  - &layer4_reduce {name: layer4.reduce, x: [32, 2048, 7, 7], w: [512, 2048, 1, 1]}
  - {<<: *layer4_reduce, sweep: *gradients}
  - &layer4_spatial {name: layer4.spatial, x: [32, 512, 7, 7], w: [512, 512, 3, 3], padding: 1}
  - {<<: *layer4_spatial, sweep: *gradients}
