# @package _global_
# Your own torch Dataset of (input, target) pairs. Keys not listed here go to its constructor.

data:
  _target_: ???
  task: null
  workers: 2  # loader processes; 0 loads in the training process
