"""Flips and shifts, a whole batch at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Augment:
    flip: bool = False
    shift: int = 0

    def __bool__(self) -> bool:
        return self.flip or self.shift > 0

    def draw(self, random: np.random.Generator, count: int) -> Tensor:
        """(count, 3): for each row, whether to mirror it, and how far to move it up and left."""
        low, high = [0, -self.shift, -self.shift], [self.flip, self.shift, self.shift]
        return torch.from_numpy(random.integers(low, high, (count, 3), endpoint=True))

    def __call__(self, x: Tensor, draws: Tensor) -> Tensor:
        """Applies `draws` to images (n, channels, height, width). Edge pixels fill what a shift uncovers."""
        height, width = x.shape[2:]
        mirror, down, across = draws.to(x.device).unsqueeze(2).unbind(1)
        columns = (torch.arange(width, device=x.device) + across).clamp(0, width - 1)
        columns = torch.where(mirror.bool(), width - 1 - columns, columns)
        if self.shift:
            rows = (torch.arange(height, device=x.device) + down).clamp(0, height - 1)
            x = x.gather(2, rows[:, None, :, None].expand_as(x))
        return x.gather(3, columns[:, None, None, :].expand_as(x))
