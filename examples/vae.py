"""A variational autoencoder, with its loss as one function."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def digits():
    return TensorDataset(torch.tensor(load_digits().data, dtype=torch.float32) / 16)


class VAE(nn.Module):
    def __init__(self, latent=8):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 128), nn.ReLU(), nn.Linear(128, 64))

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        return self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()), mean, log_variance


def compute_loss(model, batch, beta):
    (x,) = batch
    logits, mean, log_variance = model(x)
    error = F.binary_cross_entropy_with_logits(logits, x, reduction="sum") / len(x)
    kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / (2 * len(x))
    return {"loss": error + beta * kl, "error": error, "kl": kl}
