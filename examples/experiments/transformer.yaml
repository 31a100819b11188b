defaults:
  - override /data: custom
  - override /model: custom
  - override /optim: adamw
  - override /schedule: cosine

vars: {context: 64}
data: {_target_: transformer.characters, path: null, context: "${vars.context}"}
model: {_target_: transformer.Transformer, context: "${vars.context}", layers: 4, heads: 4, width: 128}
optim:
  lr: 0.001
  betas: [0.9, 0.99]
  weight_decay: 0.1
  groups: [{match: ["*.bias", "*norm.*", "*.mlp.0.*"], weight_decay: 0}]
schedule: {warmup: 0.05, final: 0.1}
clip_norm: 1
batch_size: 12
trainer: {max_steps: 2000, val_check_interval: 500}
