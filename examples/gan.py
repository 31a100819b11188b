"""A GAN as an ordinary LightningModule with two optimizers. It knows nothing of trainkit."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader


class Digits(pl.LightningDataModule):
    def __init__(self, batch_size=64):
        super().__init__()
        self.batch_size, self.images = batch_size, torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1

    def train_dataloader(self):
        return DataLoader(self.images[:1500], self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.images[1500:], 300)


class GAN(pl.LightningModule):
    def __init__(self, latent=16, lr=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(latent, 128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))

    def forward(self, count):
        return self.generator(torch.randn(count, self.hparams.latent, device=self.device))

    def training_step(self, real):
        for_generator, for_critic = self.optimizers()
        fake = self(len(real))
        critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        self.descend(for_critic, critic_loss)
        generator_loss = F.softplus(-self.critic(fake)).mean()
        self.descend(for_generator, generator_loss)
        self.log_dict({"train/critic_loss": critic_loss, "train/generator_loss": generator_loss})

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def validation_step(self, real):
        fake = self(len(real))
        self.log("val/distance", (fake.mean(0) - real.mean(0)).norm() + (fake.T.cov() - real.T.cov()).norm())

    def configure_optimizers(self):
        return [
            torch.optim.Adam(net.parameters(), self.hparams.lr, (0.5, 0.999)) for net in (self.generator, self.critic)
        ]
