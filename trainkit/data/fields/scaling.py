import numpy as np
import torch
from torch import Tensor

from trainkit.data.rows import blocks

MOST_FITTED = 1 << 26  # pixels; more would not change their mean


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


class Scaling(torch.nn.Module):
    center: Tensor
    scale: Tensor

    def __init__(self, center: list[float], scale: list[float], shape: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, exact = dtype, torch.float64 if needs_double(center, scale) else dtype
        for name, values in {"center": center, "scale": scale}.items():
            self.register_buffer(name, torch.tensor(values, dtype=exact).view(shape if values else [0]))
