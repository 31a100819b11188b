"""Tells the terminal, train.log and the loggers how training goes."""

import math
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger
from torch import nn

from trainkit import console
from trainkit.errors import RunFailed
from trainkit.training.board import Board
from trainkit.training.isolation import once_each
from trainkit.training.progress import Progress, is_validation
from trainkit.training.recipe import Recipe

MOST_EPOCH_POINTS = 500
MOST_HISTOGRAMS = 10
MOST_SHOWN = 4  # scores in an epoch's line


class Reporter:
    def __init__(self, recipe: Recipe) -> None:
        """This one reports nothing, as on every rank but the first."""
        self.recipe, self.quiet = recipe, True
        self.note: Callable[[str], None] = lambda message: None  # for train.log alone
        self.board: Board | None = None
        self.loggers: list[Logger] = [DummyLogger()]
        self.log_every = 1
        self.bar: Any = None
        self.drawn = 0.0

    def write_to(
        self, folder: Path, first_step: int, note: Callable[[str], None], more: list[Logger], quiet: bool
    ) -> None:
        self.board, self.note, self.quiet = Board(folder, first_step), note, quiet
        self.loggers = [self.board, *more]

    def say(self, message: str) -> None:
        self.note(message)
        if self.bar:
            self.bar.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif not self.quiet:
            console.say(message)

    def begin(self, progress: Progress, total_steps: int | None) -> None:
        self.log_every = self.recipe.log_every or min(max((total_steps or 0) // 100, 1), 100)
        if not self.quiet and sys.stderr.isatty():
            from rich import progress as rich
            from rich.console import Console

            columns = rich.TextColumn("{task.description}"), rich.BarColumn(), rich.TimeRemainingColumn(), "left"
            self.bar = rich.Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            self.bar.add_task("", total=total_steps, completed=progress.step)
            self.bar.start()

    def tick(self, progress: Progress) -> None:
        if self.bar and time.monotonic() - self.drawn > 0.1:
            loss = f"  loss {progress.window[-1]:<9.4g}" if progress.window else ""
            text = f"epoch {progress.epoch + 1}/{progress.epochs}{loss}"
            self.bar.update(self.bar.task_ids[0], completed=progress.step, description=text, refresh=True)
            self.drawn = time.monotonic()

    def step(self, progress: Progress, rate: float, norm: float) -> None:
        loss = math.fsum(progress.window) / len(progress.window)
        progress.window = []
        self.log({"train/loss": loss, "train/lr": rate, "train/grad_norm": norm}, progress.step)

    def scores(self, progress: Progress, scores: dict[str, float]) -> None:
        if scores and self._due(progress.epoch + 1, progress.epochs // MOST_EPOCH_POINTS):
            self.log(scores, progress.step)

    def epoch(self, progress: Progress, model: nn.Module) -> None:
        epoch, epochs = progress.epoch, progress.epochs
        if self._due(epoch, epochs // MOST_EPOCH_POINTS):
            progress.history.append({"epoch": epoch, **progress.latest})
        if self.board and self._due(epoch, math.ceil(epochs / MOST_HISTOGRAMS)):
            self.board.log_weights(model, progress.step)
        if self._due(epoch, self.recipe.report_every or math.ceil(epochs / 10)):
            self._line(f"epoch {epoch:>{len(str(epochs))}}/{epochs}", progress.latest)

    def within_epoch(self, progress: Progress) -> None:
        """After a validation. A run of few, long epochs would otherwise say next to nothing."""
        if progress.epochs < 10 and not self.recipe.report_every:
            self._line(f"step {progress.step:,}", {k: v for k, v in progress.latest.items() if is_validation(k)})

    def _line(self, start: str, scores: dict[str, float]) -> None:
        losses = sorted(name for name in scores if "loss" in name and "log_loss" not in name)
        names = dict.fromkeys([*(losses or list(scores))[: MOST_SHOWN - 1], self.recipe.monitor.name])
        cells = (f"{name} {console.cell(scores[name]):<9}" for name in names if name in scores)
        self.say("  ".join([start, *cells]).rstrip())

    def log(self, scalars: dict[str, float], step: int) -> None:
        for logger in self.loggers:
            logger.log_metrics(scalars, step)

    def __enter__(self) -> "Reporter":
        show, note = warnings.showwarning, once_each(lambda message, *_: self.note(f"warning: {message}"))

        def show_and_note(*warning: Any) -> None:
            show(*warning)
            note(*warning)

        self.show, warnings.showwarning = show, show_and_note  # type: ignore[assignment]
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        warnings.showwarning = self.show
        if error is not None:
            with suppress(RunFailed):
                self.note(f"{type(error).__name__}: {error}")
        if self.bar:
            self.bar.stop()
        if self.board:
            self.board.file.close()
        for logger in self.loggers[1:] if error is None else ():  # Lightning's own call came before the test scores
            logger.finalize("success")

    def _due(self, epoch: int, every: int) -> bool:
        return epoch % max(every, 1) == 0 or epoch == self.recipe.epochs
