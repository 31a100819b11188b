# @package _global_
# A folder for each class, with or without train, val and test above them.

data:
  _target_: trainkit.data.images.images
  path: ???
  test_path: null
  size: null  # side in pixels; null: the images' own, from 16 to 64
epochs: 30
batch_size: 32
