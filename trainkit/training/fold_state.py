"""The state of a run with several members. Each has a state of its own, with its own best epoch."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit import console
from trainkit.engines.eager import Engine
from trainkit.training.callbacks import Around
from trainkit.training.recipe import FoldRecipe
from trainkit.training.task_state import Learning, TaskState
from trainkit.training.together import Together


class FoldState(Learning):
    """While it trains, a score is the mean of the members' scores. At its end, they are taken over all rows at once."""

    recipe: FoldRecipe

    def __init__(self, recipe: FoldRecipe, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__(recipe, checkpoint and checkpoint | {"best": None})
        saved = checkpoint["members"] if checkpoint else [None] * len(recipe.members)
        self.members = list(map(TaskState, recipe.members, saved))
        self.pool: ThreadPoolExecutor | None = None
        self._gather_best()

    def fit(self, around: Around, folder: Path) -> None:
        with ThreadPoolExecutor(self.recipe.cores) as pool:
            self.pool = pool
            super().fit(around, folder)

    def start_engine(self, note: Callable[[str], None]) -> Engine:
        note = functools.cache(note)  # the members all say the same
        engines = [member.start_engine(note) for member in self.members]
        if self.recipe.cores == 1 or not all(engine.is_self_contained for engine in engines):
            self.pool = None
        return Together(self.members, self.each)

    def each(self, work: Callable[[TaskState], Any]) -> list[Any]:
        if self.pool is None:
            return super().each(work)
        return list(self.pool.map(torch.set_grad_enabled(torch.is_grad_enabled())(work), self.members))

    def consider_each(self, scores: Sequence[dict[str, float]]) -> dict[str, float]:
        progress = self.progress
        for member, own in zip(self.members, scores):
            member.consider(own)
        progress.latest |= (mean := _mean([member.progress.latest for member in self.members]))
        if self.members[0].progress.scored_step == self.members[0].progress.step:
            progress.scored_step = progress.step
            self._gather_best()
        return {name: mean[name] for name in scores[0] if name in mean}

    def end_epoch(self) -> None:
        for number, member in enumerate(self.members):
            if number:  # the first one's rows are counted step by step
                self.progress.samples += sum(member.engine.work.batches.step_rows[: member.progress.position])
            member.end_epoch()
            member.progress.next_epoch()

    def _gather_best(self) -> None:
        progress, bests = self.progress, [member.best for member in self.members]
        if None not in bests:
            progress.best = _mean([member.progress.best for member in self.members])
            progress.best_epochs = [member.progress.best_epoch for member in self.members]
            progress.best_epoch = max(progress.best_epochs)  # so patience ends once no member has gained for so long
            self.best = {f"members.{n}.{k}": v for n, best in enumerate(bests) for k, v in (best or {}).items()}
            self.best_of_loss, self.best_is_saved = self.members[0].best_of_loss, False

    def load_best(self) -> None:
        super().load_best()
        recipe, task = self.recipe, self.recipe.task
        if "val" in recipe.splits:
            scores = task.score(
                task.scoring(recipe.splits["val"]), "val", recipe.monitor.name, forward=self.forward("val")
            )
            own, spread = [member.progress.best for member in self.members], {}
            for name in (name for name in scores if all(name in each for each in own)):
                spread[name.replace("val", console.SPREAD, 1)] = statistics.stdev(each[name] for each in own)
            self.progress.best |= {name: value for name, value in scores.items() if math.isfinite(value)} | spread
            self.best_is_saved = False
            super().load_best()  # with the threshold that those scores have chosen

    def shown(self) -> nn.Module:
        return self.members[0].recipe.model

    def last_checkpoint(self) -> dict[str, Any]:
        members = [member.last_checkpoint() for member in self.members]
        weights = {f"members.{n}.{k}": v for n, each in enumerate(members) for k, v in each["state_dict"].items()}
        place = {"epoch": self.progress.epoch, "global_step": self.progress.step, "progress": asdict(self.progress)}
        return {"state_dict": weights, "members": members} | place


def _mean(scores: Sequence[dict[str, float]]) -> dict[str, float]:
    shared = [name for name in scores[0] if all(name in each for each in scores)]
    return {name: statistics.fmean(each[name] for each in scores) for name in shared}
