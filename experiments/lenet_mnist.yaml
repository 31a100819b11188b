# @package _global_
defaults:
  - override /data: mnist
  - override /model: lenet

data:
  augment: {shift: 2}
epochs: 10
