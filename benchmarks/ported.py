"""More of a user's own code for own_code.py, beside that of the examples."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import transformer as language
import vae
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Subset


def vae_loss(model, batch):
    return vae.compute_loss(model, batch, beta=1)


class Digits(Dataset):
    def __init__(self):
        (self.images,) = vae.digits().tensors

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return (self.images[row].clamp(0, 1),)


def sentences():
    return [(words, words % 5) for words in (torch.randint(1, 500, (5 + n % 25,)) for n in range(3000))]


def pad(items):
    words, tags = zip(*items)
    return pad_sequence(words, True), pad_sequence(tags, True, -100)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru, self.head = nn.Embedding(500, 32), nn.GRU(32, 64, batch_first=True), nn.Linear(64, 5)

    def forward(self, words):
        return self.head(self.gru(self.embedding(words))[0])


def token_loss(model, batch):
    x, y = batch
    return {"loss": F.cross_entropy(model(x).flatten(0, 1), y.flatten()), "weight": (y >= 0).sum()}


def windows():
    return Subset(language.characters()["train"], range(0, 64 * 900, 64))


def transformer():
    return language.Transformer(num_classes=128)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8))

    def training_step(self, x):
        loss = F.cross_entropy(self.net(x), x[:, 16:24].argmax(1))
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
