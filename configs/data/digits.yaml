# @package _global_
# scikit-learn's 1,797 handwritten digits, enlarged from 8x8. Needs no network.
defaults:
  - override /model: lenet
  - override /loss: cross_entropy
  - _self_

data:
  _target_: trainkit.data.builtin.digits
  size: 32
epochs: 30
_adam_lr: 0.005
