"""A U-Net that marks discs and squares. Its targets are masks, so each pixel gets a class."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


def shapes(count=600, side=32):
    axis, masks = torch.arange(side), torch.zeros(count, side, side, dtype=torch.long)
    for label in (1, 2):
        centres, radius = torch.randint(side, (2, count, 1, 1)), torch.randint(3, side // 4 + 1, (count, 1, 1))
        down, across = (axis[:, None] - centres[0]).abs(), (axis - centres[1]).abs()
        masks[(down**2 + across**2 <= radius**2) if label == 1 else (torch.maximum(down, across) <= radius)] = label
    return TensorDataset((masks / 2 + 0.3 * torch.randn(masks.shape))[:, None], masks)


def block(before, after):
    return nn.Sequential(
        *(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()),
        *(nn.Conv2d(after, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()),
    )


class UNet(nn.Module):
    def __init__(self, in_channels, num_classes, width=8):
        super().__init__()
        self.down, self.bottom = block(in_channels, width), block(width, 2 * width)
        self.rise, self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2), block(2 * width, width)
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.head(self.up(torch.cat([skip, self.rise(self.bottom(F.max_pool2d(skip, 2)))], 1)))
