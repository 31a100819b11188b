# @package _global_
# SLNN(100) fits one period of a sine. The run folder gets fit.png.
defaults:
  - override /data: curve
  - override /model: slnn
  - override /loss: mse
  - override /optim: adam
  - override /schedule: constant

data: {size: 100, function: sin}
loss: {reduction: sum}
optim: {lr: 1.0e-4}
precision: 64
epochs: 10000
batch_size: full
log_every: 100
report_every: 100
