"""Where a run stands. With the weights and the optimizer's state, this is all that a resume needs."""

import math
from dataclasses import dataclass, field
from typing import Any

from trainkit.errors import Diverged


@dataclass
class Progress:
    epochs: int  # the total that the schedule was laid out over
    epoch: int = 0  # finished epochs
    position: int = 0  # finished steps of the current epoch
    step: int = 0
    done: bool = False
    pruned: bool = False
    loss_sum: float = 0.0  # of the current epoch, over `loss_rows`
    loss_rows: int = 0
    window: list[float] = field(default_factory=list)  # losses since the last point in TensorBoard
    latest: dict[str, float] = field(default_factory=dict)
    scored_step: int = -1
    best: dict[str, float] = field(default_factory=dict)
    best_epoch: int = 0  # counted from 1
    patience_from: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    samples: int = 0
    seconds: float = 0.0

    def add(self, losses: list[float], rows: list[int]) -> None:
        """Books the losses of the latest steps one by one, so that the sums do not depend on how many come together."""
        for step, (loss, count) in enumerate(zip(losses, rows), self.step - len(losses) + 1):
            if not math.isfinite(loss):
                raise self.diverged(f"the loss became {loss}", step)
            self.loss_sum += loss * count
            self.loss_rows += count
        self.window += losses

    def diverged(self, what: str, step: int | None = None) -> Diverged:
        return Diverged(
            f"{what} at step {step or self.step}. "
            "Lower optim.lr, set clip_norm=1, or use a wider precision; and check the data for extreme values."
        )

    def metrics(self) -> dict[str, Any]:
        """What metrics.json holds, apart from the status and the test scores."""
        metrics = {"epoch": self.epoch, "step": self.step, "best_epoch": self.best_epoch or None}
        last = {"train/loss": self.latest["train/loss"]} if "train/loss" in self.latest else {}
        speed = {"train/samples_per_second": self.samples / self.seconds} if self.seconds else {}
        return metrics | last | self.best | speed
