"""Where a run stands. With the weights and the optimizer's state, this is all that a resume needs."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from trainkit.engines.eager import Place
from trainkit.errors import Diverged


@dataclass
class Progress:
    epochs: int  # the total that the schedule was laid out over
    most_steps: int | None = None  # and the budget, if there is one
    epoch: int = 0  # finished epochs
    position: int = 0  # finished steps of the current epoch
    step: int = 0
    done: bool = False
    pruned: bool = False
    loss_sum: float = 0.0  # of the current epoch, over `loss_rows`
    loss_rows: float = 0
    parts: dict[str, list[float]] = field(default_factory=dict)  # likewise, for what a compute_loss gives besides
    window: list[float] = field(default_factory=list)  # losses since the last point in TensorBoard
    latest: dict[str, float] = field(default_factory=dict)
    scored_step: int = -1
    best: dict[str, float] = field(default_factory=dict)
    best_epoch: int = 0  # counted from 1
    best_epochs: list[int] = field(default_factory=list)  # of an ensemble's members. `best_epoch` is the latest.
    patience_from: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    samples: int = 0
    seconds: float = 0.0

    @property
    def place(self) -> Place:
        return Place(self.epoch, self.position, self.step)

    def add(self, losses: list[float], rows: list[float]) -> None:
        """Books steps one by one, so that the sums do not depend on how many come together."""
        total, weight, count = self.loss_sum, self.loss_rows, len(losses)
        for loss, over in zip(losses, rows):
            total, weight = total + loss * over, weight + over
        bad = None if math.isfinite(total) else next((n for n in range(count) if not math.isfinite(losses[n])), None)
        taken = count if bad is None else bad + 1
        self.step, self.position = self.step + taken, self.position + taken
        if bad is not None:
            raise self.diverged(f"the loss became {losses[bad]}")
        self.loss_sum, self.loss_rows = total, weight
        self.window += losses

    def add_parts(self, batches: list[tuple[dict[str, float], float]]) -> None:
        for means, over in batches:
            for name, value in means.items():
                total, weight = self.parts.get(name, (0.0, 0.0))
                self.parts[name] = [total + value * over, weight + over]

    def next_epoch(self) -> None:
        self.epoch += 1
        self.position, self.loss_sum, self.loss_rows, self.parts = 0, 0.0, 0, {}

    def diverged(self, what: str) -> Diverged:
        return Diverged(
            f"{what} at step {self.step}. "
            "Lower optim.lr, or a module's own rate; set clip_norm=1; "
            "or use a wider precision; and check the data for extreme values."
        )

    def metrics(self) -> dict[str, Any]:
        """What metrics.json holds, apart from the status and the test scores."""
        metrics: dict[str, Any] = {"epoch": self.epoch, "step": self.step, "best_epoch": self.best_epoch or None}
        metrics |= {f"best_epoch_{member}": epoch for member, epoch in enumerate(self.best_epochs)}
        last = {name: value for name, value in self.latest.items() if not is_validation(name)}
        speed = {"train/samples_per_second": self.samples / self.seconds} if self.seconds else {}
        return metrics | last | self.best | speed


def is_validation(name: str) -> bool:
    """A user's own module may log val_loss, valid/loss or loss/val."""
    return bool({"val", "valid", "validation"} & set(name.lower().replace("_", "/").replace("-", "/").split("/")))


class Clock:
    """Adds the time spent training to a run's progress."""

    def __init__(self, progress: Progress) -> None:
        self.progress, self.started = progress, 0.0

    def start(self) -> None:
        self.started = time.monotonic()

    def lap(self) -> None:
        now = time.monotonic()
        if self.started:
            self.progress.seconds += now - self.started
            self.started = now
