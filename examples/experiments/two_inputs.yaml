defaults:
  - override /data: custom
  - override /model: custom

data: {_target_: two_inputs.pairs, count: 4000}
model: {_target_: two_inputs.Siamese}
epochs: 10
