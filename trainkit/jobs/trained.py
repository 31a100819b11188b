"""A stored run put to use: evaluate and predict."""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit import console, devices
from trainkit.config import stored
from trainkit.config.overrides import Override
from trainkit.config.tree import Config
from trainkit.config.usercode import UserCode
from trainkit.data.dataset import Data, Inputs, Split
from trainkit.data.fields.media import Place
from trainkit.data.inputs import read_inputs
from trainkit.data.media import encoding
from trainkit.engines import speed
from trainkit.errors import Mistake
from trainkit.files import shown
from trainkit.jobs import media
from trainkit.jobs.parts import build_model, build_task, join
from trainkit.jobs.predictions import Predictions
from trainkit.jobs.reading import load_data
from trainkit.runs import checkpoints, kept
from trainkit.runs.folder import RunFolder
from trainkit.tasks import Ensemble, Task
from trainkit.tasks.outputs import gathered
from trainkit.training.isolation import isolated

WHERE = ("data.path", "data.test_path", "data.image_root")
READING = (
    "data.missing",
    "data.encoding",
    "data.decimal",
    "data.dayfirst",
    "data.sheet",
    "data.header",
    "data.image_root",
)


class Trained:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.folder, self.config, self.code = folder, config, UserCode(config)
        self.description = media.with_backbones_of(config, kept.description(folder))

    def moved(self, overrides: Sequence[Override]) -> tuple["Trained", list[Override]]:
        """With its backbones where `overrides` say that they are; and the rest of those."""
        mine = [override for override in overrides if override.key in stored.BACKBONES]
        trained = Trained(self.folder, stored.changed(self.config, mine, stored.BACKBONES)[0]) if mine else self
        return trained, [override for override in overrides if override not in mine]

    def plain(self, device: str = "cpu") -> Task:
        """A new copy of the model with its best weights, and none of the speed-ups."""
        best, config = checkpoints.best(self.folder), self.config
        with isolated(), self.code.importable():
            chosen = devices.choose(device, str(config["precision"]))
            rows, described = self.folder.record.get("batch_size", 1), self.description.each_member()
            task, *others = (
                build_task(config, build_model(config, each, chosen), each, chosen, rows)
                for each in described or [self.description]
            )
            task = join(config, [task, *others], self.description) if others else task
            if config.has_own_module and best["state_dict"].keys() - task.model.state_dict().keys():
                task = self._module_recipe(config, device).task
            try:
                task.load(best | {"state_dict": checkpoints.without_masks(best["state_dict"], task.model)})
            except RuntimeError as error:
                reason = " ".join(str(error).split())[:300]
                raise Mistake(f"{shown(self.folder.best)} does not fit the model in config.yaml: {reason}") from None
        task.learned.eval()
        return task

    def model(self) -> nn.Module:
        task = self.plain()
        if isinstance(task.model, Ensemble):
            task.model.finish = task.pooled
        return task.model

    @cached_property
    def task(self) -> Task:
        return self.plain("cpu" if self.config["device"]["type"] == "cpu" else "auto")

    def predict(self, source: Any, overrides: Sequence[Override] = (), decided: bool = False) -> Predictions:
        """`decided` keeps the choice among the probabilities, in place of them all."""
        task = self.with_threshold(overrides)
        task.refuse_answers("predict")
        inputs = self._read(source, overrides, labelled=False)
        with isolated(), self.code.importable():
            split = self._split(inputs)
            answers = (
                pair[0] for pair in task.answers(split, speed.for_predicting(task, len(split), self.config["fast"]))
            )
            found = gathered(map(task.decide, answers) if decided else answers, len(split))
            return Predictions(task.target, inputs, found.numpy(), task.threshold)

    def evaluate(self, source: Any = None, overrides: Sequence[Override] = ()) -> dict[str, float]:
        if source is not None and not self.description.target.TASK:
            raise Mistake("only this run's own code can make its batches, so it takes no INPUT. Leave that out.")
        with isolated(), self.code.importable():
            if chosen := self.folder.speed:
                torch.set_num_threads(chosen["threads"])  # the same threads give the same last digits
            if self.config.has_own_module:
                given = None if source is None else self.labelled(source, overrides).splits["test"]
                config = self.config if given else stored.changed(self.config, overrides, WHERE)[0]
                return self._as_its_module_does(config, given)
            task, (name, split) = (
                self.with_threshold(overrides),
                list(self.labelled(source, overrides).splits.items())[-1],
            )
            if name != "test":
                each = ", each row by the member that did not train on it" * bool(split.edges)
                console.say(f"this run has no test split, so these scores are of its {name} split{each}")
            forward = speed.for_predicting(task, len(split), self.config["fast"])
            return task.score(task.scoring(split), name, forward=forward)

    def labelled(self, source: Any, overrides: Sequence[Override]) -> Data:
        """The run's own data; or `source`, as a test split."""
        if source is not None:
            inputs = self._read(source, overrides, labelled=True)
            return Data(
                "", self.description, {"test": self._split(inputs)}, "", origin=lambda _, rows: inputs.origin(rows)
            )
        config = stored.changed(self.config, overrides, (*WHERE, "threshold"))[0]
        try:
            data = load_data(config)
        except Mistake as mistake:
            mistake.add_note("A run keeps no copy of its data. If that has moved, add data.path=NEW; or give INPUT.")
            raise
        return (encoding.encode(data, self.description, self._place) if self.description.media else data).described(
            self.description
        )

    @property
    def _place(self) -> Place:
        return Place(self.task.device, self.task.terms.precision)

    def _split(self, inputs: Inputs) -> Split:
        if not self.description.media:
            return inputs.split()
        x = encoding.encoded(self.description, inputs.x, inputs.media, self._place)
        for note in (note for part in self.description.media for note in part.notes()):
            console.say(note)
        return encoding.split_of(inputs.split(), x)

    def with_threshold(self, overrides: Sequence[Override], task: Task | None = None) -> Task:
        task = self.task if task is None else task
        config, changes = stored.changed(self.config, [o for o in overrides if o.key == "threshold"], ["threshold"])
        if not changes:
            return task
        if isinstance(config["threshold"], str):
            raise Mistake(f"threshold={config['threshold']} is chosen as a run trains. Here it takes a number.")
        task = copy.copy(task)
        task.set_threshold(config["threshold"])
        return task

    def _module_recipe(self, config: Config, device: str) -> Any:
        """With its data, and with the layers that it makes only under a Trainer."""
        from trainkit.jobs.options import Options
        from trainkit.jobs.recipe import make_recipe
        from trainkit.training.module_trials import set_up

        config = replace(config, values=config.values | {"device": {"type": device, "count": 1, "nodes": 1}})
        with isolated():  # importing Lightning has reset its loggers
            recipe: Any = make_recipe(config, Options(), record={"monitor": ""}, init=False)
            if checkpoints.best(self.folder)["state_dict"].keys() - recipe.model.state_dict().keys():
                set_up(recipe)
        return recipe

    def _as_its_module_does(self, config: Config, given: Split | None) -> dict[str, float]:
        from trainkit.training.module_trials import score

        recipe = self._module_recipe(config, "cpu" if config["device"]["type"] == "cpu" else "auto")
        if given:
            recipe = replace(recipe, data=replace(recipe.data, splits=recipe.splits | {"val": given, "test": given}))
        for split in ("test", "val"):
            with isolated(), tempfile.TemporaryDirectory() as scratch:
                if scores := score(recipe, checkpoints.best(self.folder), split, None, Path(scratch)):
                    return scores
        raise Mistake("this run has no test_step or validation_step that has data and logs a score.")

    def _read(self, source: Any, overrides: Sequence[Override], labelled: bool) -> Inputs:
        config, changes = stored.changed(self.config, overrides, (*READING, "threshold"))
        reading = copy.deepcopy(self.description.reading)
        for name in (key.removeprefix("data.") for key in changes if key in READING):
            value = config["data"][name]
            reading[name] = [value] if name == "missing" and isinstance(value, str) else value
        inputs = read_inputs(replace(self.description.as_read(), reading=reading), source, labelled)
        for note in inputs.notes:
            console.say(note)
        return inputs
