"""trainkit's LightningModule. Lightning runs the loops and the callbacks; each of its batches is a chunk of steps."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from trainkit.data.batches import NO_ROWS, Chunk
from trainkit.engines.eager import Done, Engine
from trainkit.tasks.tally import Tally
from trainkit.training import fit
from trainkit.training.callbacks import Around
from trainkit.training.recipe import Recipe


class Learner(pl.LightningModule):
    def __init__(self, recipe: Recipe, engine: Engine, state: Any, around: Around) -> None:
        super().__init__()
        self.automatic_optimization = False
        for name, module in recipe.task.learned.items():
            self.add_module(name, module)
        if recipe.ranks.world > 1 and recipe.task.terms.own_code:
            # DDP looks for unused parameters, and complains in C++, where no filter reaches, if it finds none.
            self.unused = torch.nn.Parameter(torch.zeros(1, dtype=recipe.task.dtype))
        own = set(vars(self))
        self.recipe, self.engine, self.state, self.around = recipe, engine, state, around
        self.progress, self.batches = state.progress, engine.work.batches
        self.chunks = math.ceil(len(self.batches.steps) / engine.steps_per_chunk)  # in an epoch
        self.chunk: Any = None
        self.tallies: dict[Any, Tally] = {}  # by member
        self.of_the_run = set(vars(self)) - own
        # With nothing to validate and nobody watching, epochs of one chunk can share a call as steps do.
        unwatched = not (recipe.step_by_step or recipe.trainer or "val" in recipe.splits)
        self.more_epochs = 100 if unwatched and self.chunks == 1 else 0
        if recipe.callbacks or recipe.ranks.world > 1:
            engine.step.backward, engine.step.notify = self.manual_backward, self._notify

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as a callback may make, has the weights and nothing of the run."""
        return {name: value for name, value in super().__getstate__().items() if name not in self.of_the_run}

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.get_submodule("model")(*arguments, **keywords)

    def configure_optimizers(self) -> Optimizer:
        return self.engine.optimizer

    def train_dataloader(self) -> "Epochs":
        return Epochs(self)

    def val_dataloader(self) -> Any:
        return Validation(self) if "val" in self.recipe.splits else []

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # batches are made on the device

    def on_train_start(self) -> None:
        trainer = self.trainer
        steps = int(trainer.num_training_batches) if self.recipe.step_by_step else len(self.batches.steps)
        total = int(min(steps * self.recipe.epochs, trainer.max_steps if trainer.max_steps > 0 else math.inf))
        for member in self.state.members:
            own = min(steps, len(member.engine.work.batches.steps))
            member.lay_out(total if own == steps else total // steps * own + min(total % steps, own), own)
        self.around.reporter.begin(self.progress, total)
        self.engine.every = self.around.reporter.log_every

    def training_step(self, batch: Any, index: int) -> dict[str, Tensor]:
        losses = self._train(self.chunk)
        for _ in range(self.more_epochs):
            self.on_train_epoch_end()
            self.around.judge.on_train_epoch_end(self.trainer)
            if self.trainer.should_stop:
                break
            self.around.saver.before_step()
            losses = self._train(next(self.engine.chunks(self.progress.epoch, 0)))
        fit.set_global_step(self.trainer, self.progress.step)
        return {"loss": losses[-1]}

    def _train(self, chunk: Chunk) -> Tensor:
        progress, saver = self.progress, self.around.saver
        steps, end = iter(chunk.steps), progress.step + chunk.size
        while True:
            self._book(done := self.engine.run(steps, end - progress.step, progress.place, saver.is_due))
            if progress.step == end:
                return done.losses
            saver.before_step()

    def _book(self, done: Done) -> None:
        """The one place where training waits for the device."""
        progress, summed, ranks = self.progress, self.recipe.task.summed, self.recipe.ranks
        losses, reporter, start = ranks.mean(done.losses).tolist(), self.around.reporter, 0
        step_rows = self.batches.step_rows[progress.position : progress.position + len(losses)]
        weights: list[Any] = [1] * len(losses) if summed else list(step_rows)
        for index, (of_step, rows) in enumerate(zip(() if summed else done.parts, step_rows)):
            # As objects, since the ranks' batches may differ in what they report.
            mine = [({k: float(v) for k, v in means.items()}, float(over) * share) for means, over, share in of_step]
            parts = [(means, share * rows / ranks.world) for each in ranks.gather(mine) for means, share in each]
            progress.add_parts(parts)
            weights[index] = sum(over for _, over in parts)
        progress.samples += sum(step_rows)
        for stop, rate, norm in done.points:
            progress.add(losses[start:stop], weights[start:stop])
            reporter.step(progress, float(rate), float(norm))
            start = stop
        progress.add(losses[start:], weights[start:])
        reporter.tick(progress)

    def on_validation_start(self) -> None:
        self._swap_average()
        self.recipe.ranks.share_buffers(self.recipe.model)
        self.tallies = {
            each: each.recipe.task.new_tally("val", self.recipe.monitor.name) for each in self.state.members
        }

    def validation_step(self, batch: Any, index: int) -> Any:
        def step(member: Any) -> Any:
            tally, own = self.tallies[member], self.chunk[member]
            return member.recipe.task.tally(tally, own, member.engine.step.forward) if tally.begin(own) else None

        return self.state.each(step)[0]

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            ranks = self.recipe.ranks
            self._consider([member.recipe.task.result(tally, "val", ranks) for member, tally in self.tallies.items()])

    def on_validation_end(self) -> None:
        self._swap_average()

    def on_train_epoch_end(self) -> None:
        progress = self.progress
        if not progress.position:
            return
        self.state.clock.lap()
        parts = {f"train/{name}": total / (weight or 1) for name, (total, weight) in progress.parts.items()}
        loss = progress.loss_sum / (1 if self.recipe.task.summed else progress.loss_rows or 1)
        # These belong to earlier weights than the ones that would be kept.
        progress.latest |= {
            name: value for name, value in ({"train/loss": loss} | parts).items() if math.isfinite(value)
        }
        self._show({"train/loss": loss} | parts)
        self.around.reporter.scores(progress, parts)
        spent = progress.step == self.recipe.most_steps and progress.scored_step != progress.step
        if self.recipe.monitor.split == "train" or spent:
            self._score(self.recipe.monitor.split)
        self.state.end_epoch()
        if self.more_epochs and progress.epoch + 1 >= self.recipe.epochs:  # Lightning has counted fewer
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if self.progress.scored_step != self.progress.step:  # the user's Trainer options skipped the last validation
            self._score(self.recipe.monitor.split)

    def _score(self, split: str) -> None:
        """Outside Lightning's validation loop."""
        self._swap_average()
        self.recipe.ranks.share_buffers(self.recipe.model)
        self._consider(self.state.each(lambda member: member.score(split)))
        self._swap_average()

    def _consider(self, of_each: list[dict[str, float]]) -> None:
        scores = self.state.consider_each(of_each)
        if "val/loss" in scores:
            self.around.reporter.scores(self.progress, scores)
        self._show(scores)

    def _show(self, scores: dict[str, float]) -> None:
        if self.recipe.callbacks:
            self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in scores.items()})

    def _swap_average(self) -> None:
        for member in self.state.members:
            member.swap_average()

    def _notify(self, hook: str) -> None:
        for callback in self.recipe.callbacks:
            getattr(callback, hook)(self.trainer, self, self.engine.optimizer)


class Epochs:
    """Lightning's train loader: each pass starts wherever the run stands.

    Lightning and the callbacks get the plain tensors. The chunk goes by another way, since DDP rebuilds its inputs.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def __len__(self) -> int:
        return self.learner.chunks

    def __iter__(self) -> Iterator[Any]:
        learner, progress = self.learner, self.learner.progress
        fit.count_as_done(learner.trainer, progress.position // learner.engine.steps_per_chunk)
        for chunk in learner.engine.chunks(progress.epoch, progress.position):
            learner.chunk = chunk
            yield () if chunk.items is None else chunk.items


class Validation(Epochs):
    """A batch for each member at once. Lightning is shown the first's."""

    def __len__(self) -> int:
        return max(len(member.scoring("val")) for member in self.learner.state.members)

    def __iter__(self) -> Iterator[Any]:
        members = self.learner.state.members
        for batches in itertools.zip_longest(*(member.scoring("val") for member in members), fillvalue=NO_ROWS):
            self.learner.chunk = dict(zip(members, batches))
            yield batches[0].items if batches[0].rows else ()
