defaults:
  - override /data: custom
  - override /model: custom
  - override /loss: mse

data: {_target_: autoencoder.digits}
model: {_target_: autoencoder.Autoencoder, latent: 8}
epochs: 30
