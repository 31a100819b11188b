"""Are two digits the same? An item is ((a, b), y), so the model is called with a and b."""

import torch
from sklearn.datasets import load_digits
from torch import nn


def pairs(count=4000):
    """Each split pairs images of its own, so that no test image has been trained on."""
    digits = load_digits()
    images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)

    def among(rows, count):
        first = rows[torch.randint(len(rows), (count,))]
        same = torch.arange(count) % 2
        second = rows[torch.multinomial(((labels[first, None] == labels[rows]) == same[:, None]).float(), 1)[:, 0]]
        return [((images[a], images[b]), y) for a, b, y in zip(first, second, same)]

    train, val, test = torch.randperm(len(labels)).split([1297, 250, 250])
    return {"train": among(train, count), "val": among(val, count // 8), "test": among(test, count // 8)}


class Siamese(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width))
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, a, b):
        return self.head((self.tower(a) - self.tower(b)).abs())
