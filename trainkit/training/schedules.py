"""Learning-rate schedules. One that asks for `total_steps` advances with every step; the others with every epoch."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, StepLR


def constant(optimizer: Optimizer) -> LambdaLR:
    return LambdaLR(optimizer, lambda _: 1.0)


def cosine(optimizer: Optimizer, total_steps: int, warmup: float = 0.0, final: float = 0.0) -> LambdaLR:
    """Rises in a line over the first `warmup` of the steps, then falls along half a cosine to `final` of it."""
    rise = int(warmup * total_steps)

    def factor(step: int) -> float:
        return (step + 1) / rise if step < rise else _ease(1, final, (step - rise) / (total_steps - rise))

    return LambdaLR(optimizer, factor)


def onecycle(optimizer: Optimizer, total_steps: int, warmup: float = 0.3) -> LambdaLR:
    """The rates of torch's OneCycleLR, which itself fails on very short runs and on optimizers with no momentum."""
    peak = max(warmup * total_steps - 1, 0)

    def factor(step: int) -> float:
        if step < peak:
            return _ease(1 / 25, 1, step / peak)
        return _ease(1, 1 / 25e4, (step - peak) / max(total_steps - 1 - peak, 1))

    return LambdaLR(optimizer, factor)


def step(optimizer: Optimizer, epochs: int, step_size: int | None = None, gamma: float = 0.1) -> StepLR:
    return StepLR(optimizer, step_size or math.ceil(epochs / 3), gamma)


def _ease(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(share, 1))) / 2
