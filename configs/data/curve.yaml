# @package _global_
# One sample: N points from 0 to 1 in, a function of them out.
defaults:
  - override /model: slnn
  - override /loss: mse
  - _self_

data:
  _target_: trainkit.data.builtin.curve
  size: 100
  function: sin  # sin, cos, square, sqrt, abs, step or exp; or {_target_: file.function, _partial_: true}
epochs: 1000
batch_size: full
