"""A character-level language model. Its targets are the inputs moved on by one, so each position gets a class."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


def characters(path=None, context=64):
    """Any text file; by default, the help that comes with Python. Its last tenth validates."""
    text = Path(path).read_text(encoding="utf-8") if path else "".join(topics.values())
    index = {character: number for number, character in enumerate(sorted(set(text)))}
    train, val = torch.tensor([index[character] for character in text]).tensor_split([len(text) * 9 // 10])
    windows = {"train": train.unfold(0, context + 1, 1), "val": val.unfold(0, context + 1, context)}
    return {name: TensorDataset(rows[:, :-1], rows[:, 1:]) for name, rows in windows.items()}


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):  # (rows, positions, width)
        query, key, value = self.mix(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, num_classes, context=64, layers=4, heads=4, width=128):
        super().__init__()
        self.token, self.position = nn.Embedding(num_classes, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, num_classes)
        for embedding in (self.token, self.position):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens):  # (rows, positions) to (rows, positions, num_classes)
        x = self.token(tokens) + self.position.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))
