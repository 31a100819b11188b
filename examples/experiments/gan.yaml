defaults:
  - override /data: custom
  - override /model: custom

data: {_target_: gan.Digits, batch_size: 64}
model: {_target_: gan.GAN, latent: 16, lr: 0.001}
monitor: val/distance
epochs: 60
