# @package _global_
# Your own Dataset; or for a LightningModule, its loaders. Keys not listed here go to its constructor.

data:
  _target_: ???
  task: null
  scale_target: auto  # true or false: whether a quantity is standardised for the loss; or log
  collate: null  # file.function, which makes a batch from a list of items
  workers: 2  # loader processes; 0 loads in the training process
