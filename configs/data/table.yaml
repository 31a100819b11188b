# @package _global_
# CSV, TSV, whitespace-separated text, JSON lines, Parquet or a workbook.
defaults:
  - override /model: mlp
  - _self_

data:
  _target_: trainkit.data.tables.table
  path: ???
  target: ???      # a column, or a list of quantities or of labels
  test_path: null
  task: null       # classification, regression or multilabel; null: from the target's values
  scale_target: auto  # true or false: whether a quantity is standardised for the loss; or log
  label_separator: null  # between the labels in one cell of the target
  ignore: []       # columns to leave out
  types: {}        # column: number, category, boolean, date, time, text or image
  missing: []      # more codes for a missing cell
  not_missing: []  # usual codes for one, such as NA, that are labels here
  split: auto      # random, time or group; auto: time for a series, else random
  split_by: null   # the column for a split by time or group
  header: auto     # rows of the header; 0 for none
  encoding: null   # null: UTF-8, UTF-16, cp1252 or GB18030
  decimal: null    # point or comma, where the file does not show it
  dayfirst: null   # true or false, where the file does not show it
  sheet: null      # null: a workbook's first
  image_root: null # the folder of a column's images; null: the table's own, or one inside that
epochs: 60
batch_size: auto
_adam_lr: 0.002
_mlp_lr: 0.005     # in its place, for the table model
