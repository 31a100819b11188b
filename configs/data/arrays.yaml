# @package _global_
# An .npz or .npy file, or a folder of .npy or idx files.

data:
  _target_: trainkit.data.arrays.arrays
  path: ???
  target: null  # the labels' file, when path holds the inputs alone
  test_path: null
  task: null
  scale_target: auto  # true or false: whether a quantity is standardised for the loss; or log
epochs: 30
batch_size: auto
