"""The state of a run that trainkit's own module trains."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainkit.engines import speed
from trainkit.engines.eager import Engine
from trainkit.tasks.outputs import Forward
from trainkit.training import fit
from trainkit.training.board import Board
from trainkit.training.callbacks import Around
from trainkit.training.learner import Learner
from trainkit.training.recipe import TaskRecipe
from trainkit.training.state import State, cloned, plain

# How an optimizer computes depends on the device, so a resume keeps its own choice of these.
IMPLEMENTATION = ("fused", "foreach", "capturable")


Each = Callable[[Callable[["TaskState"], Any]], list[Any]]


class Learning(State):
    """Of one model, or of an ensemble."""

    members: list["TaskState"]

    def fit(self, around: Around, folder: Path) -> None:
        engine = self.start_engine(around.reporter.note)
        trainer = fit.make_trainer(self.recipe, [], around, folder)
        fit.run(trainer, self, self.progress.step, Learner(self.recipe, engine, self, around))
        torch.set_num_threads(self.recipe.speed["threads"])  # `evaluate` has these, and must give the same digits

    def start_engine(self, note: Callable[[str], None]) -> Engine:
        raise NotImplementedError

    def each(self, work: Callable[["TaskState"], Any]) -> list[Any]:
        return list(map(work, self.members))

    def consider_each(self, scores: Sequence[dict[str, float]]) -> dict[str, float]:
        """Keeps each member's weights if its scores are its best so far, and returns the run's scores."""
        raise NotImplementedError

    def end_epoch(self) -> None:
        raise NotImplementedError

    def test(self, board: Board | None, folder: Path) -> dict[str, float]:
        recipe = self.recipe
        if "test" not in recipe.splits:
            return {}
        scoring = recipe.task.scoring(recipe.splits["test"], recipe.ranks)
        return recipe.task.score(scoring, "test", ranks=recipe.ranks, forward=self.forward("test"))

    def figures(self) -> dict[str, Any]:
        name = "val" if "val" in self.recipe.splits else "train"
        figures = self.recipe.task.figures(self.recipe.splits[name], self.forward(name))
        return {f"{name}/{tag}": found for tag, found in figures.items()}

    def forward(self, split: str) -> Forward:
        return speed.for_predicting(self.recipe.task, len(self.recipe.splits[split]), self.recipe.fast)

    def example(self) -> Any:
        if self.recipe.data.description.inputs.IS_TENSOR:
            return self.recipe.task.inputs(next(self.recipe.splits["train"].read([torch.tensor([0, 0])]))[0])

    def best_checkpoint(self) -> dict[str, Any] | None:
        best = super().best_checkpoint()
        return best and best | ({"loss": plain(self.best_of_loss)} if self.best_of_loss else {})


class TaskState(Learning):
    recipe: TaskRecipe

    def __init__(self, recipe: TaskRecipe, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__(recipe, checkpoint)
        self.members, self.scoring = [self], functools.cache(recipe.scoring)
        self.optimizer = recipe.make_optimizer(recipe.groups(), **recipe.speed.get("optimizer", {}))
        self.schedule: LRScheduler | None = None
        self.of_loss = recipe.task.of_loss
        if checkpoint:
            recipe.task.load(checkpoint)
            self.best_of_loss = checkpoint.get("best_loss", {})
        self.engine = Engine(recipe.work(), self.optimizer)  # serves a checkpoint of a run that has yet to start

    def start_engine(self, note: Callable[[str], None]) -> Engine:
        self.engine = speed.engine_for(self.engine.work, self.optimizer, note)
        return self.engine

    def swap_average(self) -> None:
        if self.engine.average:
            self.engine.average.swap()

    def score(self, split: str) -> dict[str, float]:
        recipe = self.recipe
        return recipe.task.score(
            self.scoring(split), split, recipe.monitor.name, recipe.ranks, self.engine.step.forward
        )

    def consider_each(self, scores: Sequence[dict[str, float]]) -> dict[str, float]:
        self.consider(*scores)
        return scores[0]

    def lay_out(self, total_steps: int, steps_per_epoch: int) -> None:
        """Lays the schedule out over the run, and brings it and the optimizer to where the run stands."""
        schedule = self.schedule = self.recipe.make_schedule(self.optimizer, total_steps, steps_per_epoch)
        plateau, engine = isinstance(schedule, ReduceLROnPlateau), self.engine
        engine.schedule = schedule if self.recipe.schedule_by_step and not plateau else None
        checkpoint, self.checkpoint = self.checkpoint, None
        if not checkpoint or not self.progress.step:
            return
        self.restore_modes(checkpoint)
        if plateau:
            schedule.load_state_dict(checkpoint["schedule"])
        else:
            # Replaying works for any scheduler, and for a new total as well as for the old one.
            for _ in range(self.progress.step if engine.schedule else self.progress.epoch):
                schedule.step()
        groups = self.optimizer.state_dict()["param_groups"]
        if plateau or not self.extended:
            for group, saved in zip(groups, checkpoint["optimizer"]["param_groups"]):
                group |= {key: value for key, value in saved.items() if key not in IMPLEMENTATION}
        self.optimizer.load_state_dict({"state": checkpoint["optimizer"]["state"], "param_groups": groups})
        if engine.step.scaler and checkpoint["scaler"]:
            engine.step.scaler.load_state_dict(checkpoint["scaler"])
        if engine.average:
            engine.average.values = {name: value.to(self.recipe.device) for name, value in checkpoint["ema"].items()}
        for callback in self.recipe.callbacks:
            if saved := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(saved)

    def end_epoch(self) -> None:
        assert self.schedule
        if isinstance(self.schedule, ReduceLROnPlateau):
            if self.progress.scored_step == self.progress.step:
                self.schedule.step(self.progress.latest[self.recipe.monitor.name])
        elif not self.engine.schedule:
            self.schedule.step()

    def keep_best(self) -> None:
        super().keep_best()
        self.best_of_loss = cloned(self.of_loss.state_dict())

    def last_checkpoint(self) -> dict[str, Any]:
        if self.checkpoint and self.progress.step:  # it has not trained since
            return self.checkpoint | {"progress": super().last_checkpoint()["progress"]}
        plateau, engine = self.schedule if isinstance(self.schedule, ReduceLROnPlateau) else None, self.engine
        own = {
            "optimizer": self.optimizer.state_dict(),
            "schedule": plateau and plateau.state_dict(),
            "scaler": engine.step.scaler and engine.step.scaler.state_dict(),
            "callbacks": {callback.state_key: callback.state_dict() for callback in self.recipe.callbacks},
            "loss": self.of_loss.state_dict(),
            "best_loss": self.best_of_loss,
            "ema": engine.average and engine.average.values,
        }
        return super().last_checkpoint() | plain(own)
