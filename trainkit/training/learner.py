"""The one LightningModule. Lightning runs the loops and the callbacks; each of its batches is a chunk of steps."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from trainkit.data.batches import Batch, Chunk
from trainkit.data.dataset import Pair
from trainkit.data.seeds import derive, seed_globals
from trainkit.errors import Interrupted
from trainkit.processes import Stop
from trainkit.training import devices, metrics, ranking, speed
from trainkit.training.predictor import Scored
from trainkit.training.reporter import Reporter
from trainkit.training.setup import Setup
from trainkit.training.state import State


@dataclass
class Hooks:
    """How the job around the training takes part in it."""

    save: Callable[[State], None]
    stop: Stop
    prune: Callable[[int, float], bool] = lambda epoch, score: False


class Learner(pl.LightningModule):
    def __init__(self, setup: Setup, state: State, reporter: Reporter, hooks: Hooks) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = setup.model
        self.parts, self.state, self.progress, self.reporter, self.hooks = setup, state, state.progress, reporter, hooks
        self.batches, self.scoring = setup.batches(), functools.cache(setup.scoring)
        self.run_step = speed.speed_up(setup, state, reporter.note)
        self.losses: list[Tensor] = []  # of steps that are not booked yet, still on the device
        self.clock = Clock()
        # With nothing to validate and nobody watching, epochs of one chunk can share a call as steps do.
        unwatched = not (setup.step_by_step or setup.trainer or "val" in setup.data.splits)
        self.more_epochs = 100 if unwatched and len(self.batches) == 1 else 0
        if setup.callbacks or setup.ranks.world > 1:
            state.step.backward = self.manual_backward
            state.step.notify = self._notify

    def configure_optimizers(self) -> Optimizer:
        return self.state.optimizer

    def train_dataloader(self) -> "Epochs":
        return Epochs(self)

    def val_dataloader(self) -> Any:
        return self.scoring("val") if "val" in self.parts.data.splits else []

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # batches are made on the device

    def on_train_start(self) -> None:
        trainer = self.trainer
        steps = int(trainer.num_training_batches) if self.parts.step_by_step else len(self.batches.steps)
        total = min(steps * self.parts.epochs, trainer.max_steps if trainer.max_steps > 0 else math.inf)
        self.state.lay_out(int(total), steps)
        self.reporter.begin(self.progress, int(total))
        self.clock.saved = time.monotonic()

    def on_train_epoch_start(self) -> None:
        self.clock.started = time.monotonic()

    def on_train_batch_start(self, batch: Chunk, batch_idx: int) -> None:
        self.chunk = batch  # on a GPU, DDP hands `training_step` a plain tuple in its place

    def training_step(self, batch: Pair, index: int) -> dict[str, Tensor]:
        loss = self._train(self.chunk)
        for _ in range(self.more_epochs):
            self._end_epoch()
            if self.trainer.should_stop:
                break
            loss = self._train(next(self.batches.epoch(self.progress.epoch)))
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = self.progress.step
        return {"loss": loss}

    def _train(self, chunk: Chunk) -> Tensor:
        progress, state = self.progress, self.state
        for batches in chunk.steps:
            self._save_if_due()
            self._seed()
            if not self.batches.reusable:  # views of one tensor do not allow a user's `x += self.position`
                batches = [Batch(x.clone(), y, weight) for x, y, weight in batches]
            loss = self.run_step(batches)
            self.losses.append(loss)
            progress.samples += self.batches.step_rows[progress.position]
            progress.step += 1
            progress.position += 1
            if progress.step % self.reporter.log_every == 0:
                self._book()
                self.reporter.step(progress, state)
            state.advance_schedule(epoch_ended=False)
        self._book()
        return loss

    def on_validation_start(self) -> None:
        self._lap()
        self.parts.ranks.share_buffers(self.model)
        self.scored = Scored(len(self.parts.data.splits["val"]))

    def validation_step(self, batch: Pair, index: int) -> Tensor:
        output = self.parts.predictor.output(batch[0], self.state.step.forward)
        self.scored.add(output, batch[1])
        return output

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._judge("val", *self.scored.pair())

    def on_validation_end(self) -> None:
        self.clock.started = time.monotonic()

    def on_train_epoch_end(self) -> None:
        if self.progress.position:
            self._end_epoch()

    def _end_epoch(self) -> None:
        progress, setup = self.progress, self.parts
        self._lap()
        steps_loss = progress.loss_sum / max(progress.loss_rows, 1)
        progress.latest["train/loss"] = progress.loss_sum if setup.predictor.objective.summed else steps_loss
        if setup.monitor.startswith("train/"):
            # The steps' own losses belong to earlier weights than the ones that would be kept.
            self._score("train")
        self.state.advance_schedule(epoch_ended=True)
        progress.epoch += 1
        progress.position, progress.loss_sum, progress.loss_rows = 0, 0.0, 0
        if setup.callbacks:
            self.trainer.callback_metrics["train/loss"] = torch.tensor(progress.latest["train/loss"])
        self.reporter.epoch(progress, self.model)
        waited = progress.epoch - max(progress.best_epoch, progress.patience_from)
        if progress.best and progress.epoch < setup.epochs:
            progress.pruned = self.hooks.prune(progress.epoch, progress.best[setup.monitor])
            if progress.pruned or (setup.patience is not None and waited >= max(setup.patience, 1)):
                self.trainer.should_stop = True
        elif progress.epoch >= setup.epochs:  # Lightning may have counted fewer
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if self.progress.scored_step != self.progress.step:  # the user's Trainer options skipped the last validation
            self._score(self.parts.monitor.partition("/")[0])
        self.progress.done = True

    def _save_if_due(self) -> None:
        """Runs before a step and nowhere else: then all that follows from the earlier steps has been done."""
        due = time.monotonic() - self.clock.saved >= self.parts.save_every
        signal, save = self.parts.ranks.largest(self.hooks.stop.signal, due)
        if signal or save:
            self._book()
            self._lap()
            self.hooks.save(self.state)
            self.clock.saved = time.monotonic()
        if signal:
            raise Interrupted(signal)

    def _seed(self) -> None:
        setup = self.parts
        seed = derive(setup.seed, self.progress.step, setup.ranks.rank)
        (seed_globals if setup.own_code else torch.default_generator.manual_seed)(seed)
        devices.seed(setup.device, seed)

    def _book(self) -> None:
        """Fetches the waiting losses: the one place where training waits for the device."""
        if self.losses:
            progress, count = self.progress, len(self.losses)
            losses = self.parts.ranks.mean(torch.stack(self.losses)).tolist()
            self.losses.clear()
            rows = self.batches.step_rows[progress.position - count : progress.position]
            progress.add(losses, [1] * count if self.parts.predictor.objective.summed else rows)
            self.reporter.tick(progress)

    def _lap(self) -> None:
        now = time.monotonic()
        if self.clock.started:
            self.progress.seconds += now - self.clock.started
            self.clock.started = now

    @torch.no_grad()
    def _score(self, split: str) -> None:
        """Scores a split outside Lightning's validation loop."""
        self.parts.ranks.share_buffers(self.model)
        modes = [(module, module.training) for module in self.model.modules()]
        self._judge(split, *self.parts.predictor.outputs(self.scoring(split)))
        for module, training in modes:
            module.training = training

    def _judge(self, split: str, output: Tensor, y: Tensor) -> None:
        progress, setup = self.progress, self.parts
        if setup.ranks.world > 1:
            outputs, ys = zip(*setup.ranks.gather((output.cpu().clone(), y.cpu().clone())))
            output, y = torch.cat(outputs).to(setup.device), torch.cat(ys)
        scores = metrics.score(setup.predictor.objective, output, y, split, setup.monitor)
        if not math.isfinite(scores[f"{split}/loss"]):
            raise progress.diverged(f"{split}/loss became {scores[f'{split}/loss']}")
        progress.latest |= scores
        if split == "val":
            self.reporter.scores(progress, scores)
        if setup.callbacks:
            self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in scores.items()})
        if setup.monitor in scores:
            progress.scored_step = progress.step
            if not progress.best or ranking.rank(scores, setup.monitor) < ranking.rank(progress.best, setup.monitor):
                self.state.keep_best()

    def _notify(self, hook: str) -> None:
        for callback in self.parts.callbacks:
            getattr(callback, hook)(self.trainer, self, self.state.optimizer)


@dataclass
class Clock:
    started: float = 0.0  # of the current stretch of training
    saved: float = 0.0


class Epochs:
    """Lightning's train loader: each pass starts wherever the run stands."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def __len__(self) -> int:
        return len(self.learner.batches)

    def __iter__(self) -> Iterator[Chunk]:
        progress, batches, loop = self.learner.progress, self.learner.batches, self.learner.trainer.fit_loop
        if skipped := progress.position // batches.steps_per_chunk:
            # Lightning counts batches to know when to validate and when the epoch is over.
            loop.epoch_loop.batch_progress.increment_by(skipped)
            assert loop._data_fetcher
            loop._data_fetcher.fetched += skipped
        yield from batches.epoch(progress.epoch, progress.position)
