# @package _global_
# Padded to 32x32, with the official test split.
defaults:
  - override /model: lenet
  - override /loss: cross_entropy
  - _self_

data:
  _target_: trainkit.data.downloads.fashion_mnist
  path: null  # a folder with the four idx files, gzipped or not; null: download once
epochs: 10
_adam_lr: 0.005
