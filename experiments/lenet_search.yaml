# @package _global_
# A search over LeNet's rate, decay and batch size: trainkit -m experiment=lenet_search
defaults:
  - override /model: lenet
  - override /optim: adamw
  - override /sweep: tpe

sweep:
  trials: 24
  space:
    optim.lr: tag(log, interval(1e-4, 1e-1))
    optim.weight_decay: tag(log, interval(1e-4, 1))
    batch_size: choice(32, 64, 128)
