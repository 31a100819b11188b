defaults:
  - override /data: custom
  - override /model: custom

data: {_target_: vae.digits}
model: {_target_: vae.VAE, latent: 8}
compute_loss: {_target_: vae.compute_loss, beta: 1.0}
epochs: 30
