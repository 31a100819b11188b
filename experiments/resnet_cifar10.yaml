# @package _global_
# ResNet-20, twice as wide. Meant for a GPU.
defaults:
  - override /data: cifar10
  - override /model: resnet
  - override /optim: sgd

model: {width: 32, blocks: [3, 3, 3]}
optim: {lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 5.0e-4}
loss: {label_smoothing: 0.1}
epochs: 50
