"""Raw inputs to model inputs: fitted on the training split, and the same module in training, prediction and export."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data.dataset import blocks
from trainkit.data.description import Description

MOST_FITTED = 1 << 26  # pixels; more would not change their mean
CLIP = 5.0  # a table's scaled numbers approach this bound smoothly, so that one wild cell cannot swamp a row


def moments(x: np.ndarray, rows: np.ndarray) -> tuple[list[float], list[float]]:
    """The mean and standard deviation over `rows`: for each channel of images, else for each feature."""
    axes = (0, 2, 3) if x.ndim == 4 else (0,)
    rows = rows[:: len(rows) * x[:1].size // MOST_FITTED + 1] if x.ndim == 4 else rows
    # Summing distances from one real value keeps the variance exact when the mean is huge.
    origin = np.asarray(x[rows[:1]], np.float64).mean(axes, keepdims=True)
    count, total, squares = 0, np.zeros(origin.size), np.zeros(origin.size)
    for block in blocks(x, rows):
        distance = block - origin
        count += distance.size // origin.size
        total += distance.sum(axes).ravel()
        squares += np.square(distance, out=distance).sum(axes).ravel()
    deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return (origin.ravel() + total / count).tolist(), np.where(deviation > 0, deviation, 1.0).tolist()


def needs_double(center: list[float], scale: list[float]) -> bool:
    """Whether float32 would blur the differences between values, as it does for timestamps."""
    return any(abs(middle) > 1e4 * spread or not 1e-30 < spread < 1e30 for middle, spread in zip(center, scale))


def soft_clip(z: Any) -> Any:
    """For an array or a tensor."""
    return z / (1 + (z / CLIP) ** 2) ** 0.5


class Preprocess(nn.Module):
    center: Tensor
    scale: Tensor
    gaps: Tensor
    hot_column: Tensor
    hot_code: Tensor

    def __init__(self, description: Description, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.description, self.dtype = description, dtype
        exact = torch.float64 if needs_double(description.center, description.scale) else dtype
        shape = [-1, 1, 1] if description.is_image else [-1, *description.raw_shape[1:]]
        for name in ("center", "scale"):
            values = torch.tensor(getattr(description, name), dtype=exact)
            self.register_buffer(name, values.view(shape) if len(values) else values)
        hot = [(column, code) for column, width in enumerate(description.levels) for code in range(width)]
        self.register_buffer("gaps", torch.tensor(description.gaps, dtype=torch.long))
        self.register_buffer("hot_column", torch.tensor([len(description.center) + c for c, _ in hot]).long())
        self.register_buffer("hot_code", torch.tensor([code for _, code in hot], dtype=exact))

    def forward(self, x: Tensor) -> Tensor:
        if self.description.kind == "table":
            return self._table(x.to(self.center.dtype))
        if self.description.pad:
            x = F.pad(x, [self.description.pad] * 4)
        if self.description.center:
            x = x.to(self.center.dtype, copy=True).sub_(self.center).div_(self.scale)
        # Whole numbers that a Dataset gives unscaled are most likely indices, for an embedding.
        return x.to(self.dtype) if x.is_floating_point() or x.dtype == torch.bool else x

    def _table(self, x: Tensor) -> Tensor:
        parts = []
        if self.description.center:
            numbers = x[:, : len(self.description.center)]
            z = ((numbers - self.center) / self.scale).clamp(-1e6, 1e6)
            parts.append(torch.where(numbers.isnan(), 0, soft_clip(z)))
        if self.description.gaps:
            parts.append(x.index_select(1, self.gaps).isnan())
        if self.description.levels:
            # An unseen category has no code, and so lights none of its column's inputs.
            parts.append(x.index_select(1, self.hot_column) == self.hot_code)
        return torch.cat([part.to(self.dtype) for part in parts], 1)
