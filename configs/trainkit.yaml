# The root config. Each kind of data sets its own model, loss, schedule and epochs over these.
defaults:
  - _self_
  - model: auto
  - loss: auto
  - optim: adam
  - schedule: onecycle
  - device: auto
  - data: digits
  - sweep: grid
  - experiment: null

epochs: 20
batch_size: 64      # rows in a batch, over all devices; or full; or auto, which grows with the data
seed: 0
precision: 32       # 32, 64, bf16 or 16
accumulate: 1       # batches in each optimizer step
clip_norm: null
clip_value: null
monitor: null       # picks the best epoch; null: by the data, val/loss or val/accuracy
monitor_mode: null  # min or max, where the name does not say
patience: null      # stop after this many epochs with no new best
init: null          # a run whose best weights start this one
out: null           # the run or sweep folder; null: a new one in outputs/
compute_loss: null  # {_target_: file.function}, called with the model and a batch, in place of loss
metrics: {}         # more scores: {NAME: {_target_: ...}}
freeze: []          # patterns of parameters that are not trained, such as backbone.*
ema: null           # a decay: an average of the weights is scored and kept
folds: auto         # members of an ensemble, each validated on its own fold; auto: 1, but for a table's mlp
threshold: 0.5      # for two classes or labels; or f1 or accuracy, to maximise on validation
fast: true          # false turns every speed-up off
compile: false      # torch.compile, for large models
threads: null       # CPU threads; null: by the model's size
save_every: 30      # seconds between checkpoints
log_every: null     # steps between points in TensorBoard; null: by the run's length, at most 100
report_every: null  # epochs between printed lines; null: ten lines a run
callbacks: []       # Lightning callbacks, each with a _target_
trainer: {}         # passed on to Lightning's Trainer
vars: {}            # your own keys, for ${vars.NAME} and for labelling runs

optim:
  groups: []        # [{match: "*.bias", weight_decay: 0}]; the first match wins

data:
  val_size: null    # share of the rows; null: 10%, more on small data
  test_size: null
  split_seed: 0
  augment:
    flip: false     # mirror half of the images
    shift: 0        # move each image by up to this many pixels

# Adam's rate for this kind of data. It feeds optim.lr, and is not part of the composed config.
_adam_lr: 0.003
_finetune_lr: 0.0004  # in its place, with model.finetune
