"""Tells the terminal, train.log and TensorBoard how training goes."""

import math
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from torch import nn

from trainkit import console
from trainkit.errors import RunFailed
from trainkit.files import append
from trainkit.training.board import Board
from trainkit.training.progress import Progress
from trainkit.training.setup import Setup
from trainkit.training.state import State

MOST_EPOCH_POINTS = 500
MOST_HISTOGRAMS = 10


class Reporter:
    """With no `folder`, as on every rank but the first, it reports nothing."""

    def __init__(self, setup: Setup, folder: Path | None, first_step: int, quiet: bool) -> None:
        self.setup, self.folder, self.quiet = setup, folder, quiet or folder is None
        self.board = Board(folder, first_step) if folder else None
        self.loggers: list[Logger] = [self.board] if self.board else []
        self.log_every = 1
        self.bar: Any = None
        self.drawn = 0.0

    def attach(self, loggers: list[Logger]) -> list[Logger]:
        """Adds the user's own loggers to the board, and returns them all."""
        self.loggers += loggers
        return self.loggers

    def note(self, message: str) -> None:
        """For train.log alone."""
        if self.folder:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S")
            append(self.folder / "train.log", "".join(f"{stamp}  {line}\n" for line in message.splitlines()))

    def say(self, message: str) -> None:
        self.note(message)
        if self.bar:
            self.bar.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif not self.quiet:
            console.say(message)

    def begin(self, progress: Progress, total_steps: int) -> None:
        self.log_every = self.setup.log_every or min(max(total_steps // 100, 1), 100)
        if not self.quiet and sys.stderr.isatty():
            from rich import progress as rich
            from rich.console import Console

            columns = rich.TextColumn("{task.description}"), rich.BarColumn(), rich.TimeRemainingColumn(), "left"
            self.bar = rich.Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            self.bar.add_task("", total=total_steps, completed=progress.step)
            self.bar.start()

    def tick(self, progress: Progress) -> None:
        if self.bar and time.monotonic() - self.drawn > 0.1:
            text = f"epoch {progress.epoch + 1}/{progress.epochs}  loss {progress.window[-1]:<9.4g}"
            self.bar.update(self.bar.task_ids[0], completed=progress.step, description=text, refresh=True)
            self.drawn = time.monotonic()

    def step(self, progress: Progress, state: State) -> None:
        loss = math.fsum(progress.window) / len(progress.window)
        progress.window = []
        rate = float(state.optimizer.param_groups[0]["lr"])
        self.log({"train/loss": loss, "train/lr": rate, "train/grad_norm": state.step.gradient_norm()}, progress.step)

    def scores(self, progress: Progress, scores: dict[str, float]) -> None:
        if self._due(progress.epoch + 1, progress.epochs // MOST_EPOCH_POINTS):
            self.log(scores, progress.step)

    def epoch(self, progress: Progress, model: nn.Module) -> None:
        epoch, epochs = progress.epoch, progress.epochs
        if self._due(epoch, epochs // MOST_EPOCH_POINTS):
            progress.history.append({"epoch": epoch, **progress.latest})
        if self.board and self._due(epoch, math.ceil(epochs / MOST_HISTOGRAMS)):
            self.board.log_weights(model, progress.step)
        if self._due(epoch, self.setup.report_every or math.ceil(epochs / 10)):
            names = [
                name
                for name in dict.fromkeys(["train/loss", "val/loss", self.setup.monitor])
                if name in progress.latest
            ]
            scores = "  ".join(f"{name} {console.cell(progress.latest[name]):<9}" for name in names)
            self.say(f"epoch {epoch:>{len(str(epochs))}}/{epochs}  {scores}".rstrip())

    def log(self, scalars: dict[str, float], step: int) -> None:
        for logger in self.loggers:
            logger.log_metrics(scalars, step)

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            with suppress(RunFailed):
                self.note(f"{type(error).__name__}: {error}")
        if self.bar:
            self.bar.stop()
        if self.board:
            self.board.file.close()

    def _due(self, epoch: int, every: int) -> bool:
        return epoch % max(every, 1) == 0 or epoch == self.setup.epochs
