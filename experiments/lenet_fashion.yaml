# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: lenet
  - override /optim: adamw

optim: {lr: 0.005, weight_decay: 0.1}
loss: {label_smoothing: 0.1}
epochs: 15
