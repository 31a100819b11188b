# @package _global_
# LeNet the classic way: squared error against one-hot targets, and plain SGD.
defaults:
  - override /model: lenet
  - override /loss: mse
  - override /optim: sgd
  - override /schedule: constant

optim: {lr: 0.01, momentum: 0.0}
# Plain SGD at this rate needs many steps.
batch_size: 8
epochs: 100
