# @package _global_
# With the official test split.
defaults:
  - override /model: resnet
  - override /loss: cross_entropy
  - _self_

data:
  _target_: trainkit.data.downloads.cifar10
  path: null  # the binary version: its archive, or the unpacked folder; null: download once
  augment: {flip: true, shift: 4}
epochs: 30
batch_size: 128
_adam_lr: 0.005
